// How far a generation may rise at once. Without a limit, one peer could use up all the numbers.
#pragma once

#include <cstdint>

#include "lib/util/status.h"

namespace qs::internal {

inline constexpr uint64_t kLargestGenerationStep = uint64_t{1} << 32;

inline absl::Status CheckGenerationStep(uint64_t from, uint64_t to, uint64_t slack = 0) {
  if (to <= from || to - from <= kLargestGenerationStep + slack) return absl::OkStatus();
  return absl::InvalidArgumentError(
      fmt::format("generation {} is implausible: it is more than 2^32 above {}", to, from));
}

}  // namespace qs::internal
