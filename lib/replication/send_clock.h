// When a parent sent a frame, on the follower's own clock.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/time/time.h"

namespace qs::internal {

// What another node's clock showed, some time after `asked_at` on this node's.
struct ClockReading {
  uint64_t node = 0;
  absl::Duration asked_at = {};
  absl::Duration shown = {};
};

// The time of arrival will not do: a frame may have lain in a buffer. Nor can arrivals tell a link
// that has slowed down from clocks that drift apart. Only a question and its answer can, so the
// parent's clock is tied to this one by the request, then by each probe. A tie errs on the old
// side; what the clocks have drifted since the last one is unknown.
//
// `elapsed` is the time since the request arrived, by the parent's clock.
class SendClock {
 public:
  explicit SendClock(absl::Duration requested_at) : origin_(requested_at) {}

  // The parent's clock reached `elapsed` no earlier than `asked_at`.
  void Tie(absl::Duration asked_at, absl::Duration elapsed) {
    constexpr int kSecondsPerSecondOfDrift = 2000;
    if (elapsed < tied_at_) return;
    // A slow probe says less than the last tie still does.
    origin_ =
        std::max(asked_at - elapsed, origin_ - (elapsed - tied_at_) / kSecondsPerSecondOfDrift);
    tied_at_ = elapsed;
  }

  absl::Duration SentAt(absl::Duration elapsed, absl::Duration received_at) {
    origin_ = std::min(origin_, received_at - elapsed);
    return origin_ + elapsed;
  }

 private:
  absl::Duration origin_;  // When the request arrived.
  absl::Duration tied_at_;
};

}  // namespace qs::internal
