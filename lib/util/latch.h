// An event that happens once, for which callers can wait with or without blocking.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <utility>

#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Thread-safe. Copies share one event.
class Latch {
 public:
  bool is_open() const { return state_->open; }

  void Open() const {
    state_->open = true;
    Release(Deadline::Never());
  }

  void Wait(Deadline deadline) const {
    MutexLock lock(state_->mu);
    while (!is_open() && state_->opened.Wait(state_->mu, deadline)) {
    }
  }

  // Calls `then`, which must not block, once the latch is open or the deadline has passed.
  void WaitAsync(Deadline deadline, Task then) const {
    {
      MutexLock lock(state_->mu);
      if (!is_open()) {
        const Task expire = [latch = *this] { latch.Release(Deadline::Now()); };
        state_->waiters.emplace(Runtime::System().RunAt(deadline, expire), std::move(then));
        return;
      }
    }
    then();
  }

 private:
  struct State {
    std::atomic<bool> open = false;
    Mutex mu;
    CondVar opened;
    std::map<TimerId, Task> waiters ABSL_GUARDED_BY(mu);  // In the order of their deadlines.
  };

  // Calls the waiters whose deadlines are no later than `until`.
  void Release(Deadline until) const {
    std::map<TimerId, Task> released;
    {
      MutexLock lock(state_->mu);
      state_->opened.NotifyAll();
      while (!state_->waiters.empty() && state_->waiters.begin()->first.first <= until.time()) {
        released.insert(state_->waiters.extract(state_->waiters.begin()));
      }
    }
    for (const auto& [timer, then] : released) {
      Runtime::System().CancelTimer(timer);
      then();
    }
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace qs::internal
