#include "lib/rpc/server/event_loop.h"

#include <utility>

#include "lib/rpc/client/connection.h"
#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal {

absl::Status EventLoop::Start() {
  QS_ASSIGN_OR_RETURN(thread_, StartThread("qs-server", [this] { Run(); }));
  return absl::OkStatus();
}

void EventLoop::Stop() {
  {
    MutexLock lock(mu_);
    if (std::exchange(stopped_, true)) return;
  }
  if (!thread_.joinable()) return ShutDownAndDrain(*queue_);
  queue_->Shutdown();
  thread_.join();
}

void EventLoop::Post(Task task) {
  MutexLock lock(mu_);
  if (stopped_) return;
  posted_.push_back(std::move(task));
  if (posted_.size() == 1) alarm_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_alarm_);
}

TimerId EventLoop::RunAt(Deadline deadline, Task task) {
  const TimerId id(deadline.time(), ++timers_made_);
  timers_.emplace(id, std::pair(deadline, std::move(task)));
  return id;
}

void EventLoop::Run() {
  while (true) {
    const gpr_timespec until = timers_.empty() ? gpr_inf_future(GPR_CLOCK_MONOTONIC)
                                               : ToGrpc(timers_.begin()->second.first);
    void* tag = nullptr;
    bool ok = false;
    const auto next = queue_->AsyncNext(&tag, &ok, until);
    if (next == grpc::CompletionQueue::SHUTDOWN) return;
    if (next == grpc::CompletionQueue::GOT_EVENT) {
      const Tag handle = *static_cast<Tag*>(tag);  // A copy, since it may destroy its owner.
      handle(ok);
    }
    while (!timers_.empty() && timers_.begin()->second.first.passed()) {
      timers_.extract(timers_.begin()).mapped().second();
    }
  }
}

void EventLoop::RunPosted() {
  std::vector<Task> tasks;
  {
    MutexLock lock(mu_);
    tasks.swap(posted_);
  }
  for (const Task& task : tasks) task();
}

}  // namespace qs::internal
