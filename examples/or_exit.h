// The examples end at the first error in setting up. A service would handle it.
#pragma once

#include <cstdlib>
#include <iostream>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

inline void OrExit(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::_Exit(EXIT_FAILURE);
}

template <typename T>
T OrExit(absl::StatusOr<T> result) {
  OrExit(result.status());
  return *std::move(result);
}
