// What the standard health service says, and who is watching it.
#pragma once

#include <atomic>
#include <map>
#include <utility>

#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Thread-safe.
class HealthState {
 public:
  bool serving() const { return serving_; }
  void Set(bool serving) {
    if (serving_.exchange(serving) == serving) return;
    MutexLock lock(mu_);
    for (const auto& [watcher, changed] : watchers_) changed();
  }

  // `changed` must not block.
  void Subscribe(const void* watcher, Task changed) {
    MutexLock lock(mu_);
    watchers_[watcher] = std::move(changed);
  }
  void Unsubscribe(const void* watcher) {
    MutexLock lock(mu_);
    watchers_.erase(watcher);
  }

 private:
  std::atomic<bool> serving_ = true;
  Mutex mu_;
  std::map<const void*, Task> watchers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
