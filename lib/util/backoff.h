// Exponential backoff: the pauses between attempts at something that keeps failing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/time/time.h"

namespace qs::internal {

// A value with no clock and no randomness of its own, so that state machines can hold one.
class Backoff {
 public:
  Backoff(absl::Duration first, absl::Duration longest) : first_(first), longest_(longest) {}

  // The pause to make now. The one after it is twice as long, up to the longest.
  absl::Duration Next() { return std::exchange(next_, std::min(2 * next_, longest_)); }
  // After a success.
  void Reset() { next_ = first_; }

 private:
  absl::Duration first_;
  absl::Duration longest_;
  absl::Duration next_ = first_;
};

// Between half and all of `pause`, so that nodes that failed together do not return together.
inline absl::Duration Jitter(absl::Duration pause, uint64_t random) {
  return pause / 2 + pause * static_cast<int64_t>(random % 1000) / 2000;
}

}  // namespace qs::internal
