// When a parent sent a frame, on the follower's own clock.
#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace qs::internal {

// The time of arrival will not do: a frame may have lain in a buffer while either end was frozen.
// The parent says how long after the request it sent each frame, and it got the request no earlier
// than it was sent, so the sum of the two errs on the old side. Only the clocks' rates matter.
class SendClock {
 public:
  explicit SendClock(absl::Duration requested_at)
      : requested_at_(requested_at), origin_(requested_at) {}

  absl::Duration SentAt(absl::Duration elapsed, absl::Duration received_at) {
    constexpr int kSecondsPerSecondOfDrift = 2000;
    const absl::Duration latest_origin = received_at - elapsed;
    // A faster parent's clock must not pass for a shorter round trip.
    round_trip_ = std::clamp(latest_origin - requested_at_ + elapsed / kSecondsPerSecondOfDrift,
                             absl::ZeroDuration(), round_trip_);
    // Follows a slower parent's clock, but only as fast as two real clocks can drift apart.
    origin_ = std::min(origin_ + (elapsed - elapsed_) / kSecondsPerSecondOfDrift,
                       latest_origin - round_trip_);
    elapsed_ = elapsed;
    return origin_ + elapsed;
  }

  // The most by which SentAt errs.
  absl::Duration round_trip() const { return round_trip_; }

 private:
  const absl::Duration requested_at_;
  absl::Duration origin_;
  absl::Duration elapsed_;
  absl::Duration round_trip_ = absl::InfiniteDuration();
};

}  // namespace qs::internal
