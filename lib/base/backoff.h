// The pauses between the attempts at one request.
#pragma once

#include "lib/base/hash.h"
#include "lib/base/patience.h"

namespace qs::internal {

class Backoff {
 public:
  explicit Backoff(const Patience& patience) : patience_(patience) {}

  // Call it after a failure that may pass. False if no further attempt should be made.
  bool Pause() {
    const Deadline retry_at =
        Deadline::After(pause_ + pause_ * static_cast<int64_t>(RandomId() % 100) / 100);
    pause_ *= 2;
    return ++attempts_ < patience_.attempts && retry_at <= patience_.deadline &&
           patience_.halt.SleepUntil(retry_at);
  }

 private:
  const Patience& patience_;
  int attempts_ = 0;
  absl::Duration pause_ = absl::Milliseconds(25);
};

}  // namespace qs::internal
