#include "lib/db/index_wait.h"

#include <utility>

namespace qs::internal {

// The timer is the system's, since a deadline is in real time and a wait may outlive its node's
// runtime.
IndexWait::IndexWait(const Core& core, Index index, Deadline deadline,
                     std::function<void(absl::Status)> done)
    : core_(core),
      index_(index),
      done_(std::move(done)),
      subscription_(core.notifier(), index, [this] { Finish(); }) {
  if (finished_) return;
  timer_ = Runtime::System().RunAt(deadline, timer_guard_.Wrap([this] { Finish(); }));
}

IndexWait::~IndexWait() {
  if (timer_) Runtime::System().CancelTimer(*timer_);
  timer_guard_.Close();
}

void IndexWait::Finish() {
  if (!finished_.exchange(true)) done_(core_.CheckReached(index_));
}

}  // namespace qs::internal
