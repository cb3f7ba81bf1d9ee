#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace qs::internal {

// The longest that a server leaves a watch with this `max_age` without a message.
inline absl::Duration WatchHeartbeatPeriod(absl::Duration max_age) {
  return std::clamp(max_age / 8, absl::Milliseconds(10), absl::Seconds(10));
}

}  // namespace qs::internal
