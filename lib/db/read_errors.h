// Counting the read calls that fail. Each is counted once, where its error leaves the library.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace qs::internal {

class Core;

// How the error of a read that exceeds its max_age begins.
inline constexpr std::string_view kStaleView = "the view is stale";

// Adds to NodeStats::reads_refused or reads_failed, and returns `error`.
[[gnu::cold]] absl::Status CountReadError(Core& core, absl::Status error);

inline const absl::Status& StatusIn(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusIn(const absl::StatusOr<T>& result) {
  return result.status();
}

// Returns `read()`, without moving it, and counts its error if it has one.
template <typename Read>
auto CountIfFails(Core& core, const Read& read) {
  auto result = read();
  if (!result.ok()) [[unlikely]] {
    CountReadError(core, StatusIn(result)).IgnoreError();
  }
  return result;
}

}  // namespace qs::internal
