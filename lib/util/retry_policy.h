// How long a caller waits for another server.
#pragma once

#include <algorithm>

#include "lib/util/mutex.h"

namespace qs::internal {

// Ends every request that was made with it. Thread-safe.
class CancellationToken {
 public:
  void At(Deadline deadline) {
    MutexLock lock(mu_);
    at_ = std::min(at_, deadline);
    moved_.NotifyAll();
  }
  void Now() { At(Deadline::Now()); }

  bool reached() const {
    MutexLock lock(mu_);
    return at_.passed();
  }

  // False if the halt comes first.
  bool SleepUntil(Deadline deadline) const {
    MutexLock lock(mu_);
    while (moved_.Wait(mu_, std::min(at_, deadline))) {
    }
    return !at_.passed();
  }

 private:
  mutable Mutex mu_;
  mutable CondVar moved_;
  Deadline at_ ABSL_GUARDED_BY(mu_) = Deadline::Never();
};

struct RetryPolicy {
  const CancellationToken& cancellation;
  // After faults that may pass. The pauses between eight add up to five seconds or so.
  int attempts = 4;
  // Even without one, a request ends when it stalls.
  Deadline deadline = Deadline::Never();
};

}  // namespace qs::internal
