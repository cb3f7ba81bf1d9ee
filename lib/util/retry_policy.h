// Retries, deadlines and cancellation for requests to other servers.
#pragma once

#include <algorithm>

#include "lib/util/backoff.h"
#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Cancels every request that was made with it, now or at a deadline. Thread-safe.
class CancellationToken {
 public:
  void At(Deadline deadline) {
    MutexLock lock(mu_);
    at_ = std::min(at_, deadline);
    changed_.NotifyAll();
  }
  void Cancel() { At(Deadline::Now()); }

  bool reached() const {
    MutexLock lock(mu_);
    return at_.passed();
  }

  // False if the cancellation comes first.
  bool SleepUntil(Deadline deadline) const {
    MutexLock lock(mu_);
    while (changed_.Wait(mu_, std::min(at_, deadline))) {
    }
    return !at_.passed();
  }

 private:
  mutable Mutex mu_;
  mutable CondVar changed_;
  Deadline at_ ABSL_GUARDED_BY(mu_) = Deadline::Never();
};

struct RetryPolicy {
  const CancellationToken& cancellation;
  // The most tries after transient failures. The pauses between eight add up to about five seconds.
  int attempts = 4;
  // Even without a deadline, a request ends when it stalls.
  Deadline deadline = Deadline::Never();
};

// The attempts at one request.
class Retries {
 public:
  explicit Retries(const RetryPolicy& policy) : policy_(policy) {}

  // Backs off after a transient failure. Returns false if no further attempt should be made.
  bool Pause() {
    const Deadline retry_at =
        Deadline::After(Jitter(backoff_.Next(), Runtime::System().RandomId()));
    return ++attempts_ < policy_.attempts && retry_at <= policy_.deadline &&
           policy_.cancellation.SleepUntil(retry_at);
  }

 private:
  const RetryPolicy& policy_;
  int attempts_ = 0;
  Backoff backoff_{absl::Milliseconds(50), absl::InfiniteDuration()};
};

}  // namespace qs::internal
