// A WaitFor that holds no thread.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "lib/db/core.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Calls `done` once with what Core::WaitFor would return, unless it is destroyed first. `done` runs
// inside the constructor, on the timer thread, or on a committing or closing thread under the
// notifier's lock. So it must not block, call the node or destroy this, and a lock that it takes
// must not be held around the constructor or destructor. It never runs after the destructor has
// returned. The core must outlive this.
class IndexWait {
 public:
  IndexWait(const Core& core, Index index, Deadline deadline,
            std::function<void(absl::Status)> done);
  ~IndexWait();

 private:
  void Finish();

  const Core& core_;
  const Index index_;
  const std::function<void(absl::Status)> done_;
  std::atomic<bool> finished_ = false;
  CallbackGuard timer_guard_;
  std::optional<TimerId> timer_;
  CommitNotifier::IndexSubscription subscription_;
};

}  // namespace qs::internal
