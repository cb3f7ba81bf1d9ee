// The pauses between the attempts at one request.
#pragma once

#include "lib/util/hash.h"
#include "lib/util/retry_policy.h"
#include "lib/util/runtime.h"

namespace qs::internal {

class Backoff {
 public:
  explicit Backoff(const RetryPolicy& retry) : retry_(retry) {}

  // Call it after a failure that may pass. False if no further attempt should be made.
  bool Pause() {
    const Deadline retry_at = Deadline::After(
        pause_ + pause_ * static_cast<int64_t>(Runtime::System().RandomId() % 100) / 100);
    pause_ *= 2;
    return ++attempts_ < retry_.attempts && retry_at <= retry_.deadline &&
           retry_.cancellation.SleepUntil(retry_at);
  }

 private:
  const RetryPolicy& retry_;
  int attempts_ = 0;
  absl::Duration pause_ = absl::Milliseconds(25);
};

}  // namespace qs::internal
