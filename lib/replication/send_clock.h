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

// A frame's age counts from when it was sent. Its time of arrival is no substitute, since it may
// have waited in a buffer, and arrival times cannot tell a slower link from clocks that drift. A
// round trip can: the parent read its clock after this node asked. So the request, and then each
// probe, ties the parent's clock to this one, in a way that can only make frames seem older.
//
// `elapsed` is the time since the request arrived, by the parent's clock.
class SendClock {
 public:
  explicit SendClock(absl::Duration requested_at) : origin_(requested_at) {}

  // The parent's clock reached `elapsed` no earlier than `asked_at`.
  void Calibrate(absl::Duration asked_at, absl::Duration elapsed) {
    constexpr int kSecondsPerSecondOfDrift = 2000;
    if (elapsed < tied_at_) return;
    // Both are lower bounds on the origin: this probe, and the last estimate less the most that the
    // clocks can have drifted since. The second is the better one if this probe was slow.
    origin_ =
        std::max(asked_at - elapsed, origin_ - (elapsed - tied_at_) / kSecondsPerSecondOfDrift);
    tied_at_ = elapsed;
  }

  absl::Duration SentAt(absl::Duration elapsed, absl::Duration received_at) {
    origin_ = std::min(origin_, received_at - elapsed);
    return origin_ + elapsed;
  }

 private:
  absl::Duration origin_;  // When the request reached the parent, on this node's clock.
  absl::Duration tied_at_;
};

}  // namespace qs::internal
