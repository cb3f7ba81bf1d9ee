#include "lib/rpc/server/event_loop.h"

#include <algorithm>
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
  // gRPC reads the sockets only when the queue is empty. Calls that keep sending could keep it from
  // ever being so, and then no request or ping would be answered. So it is emptied this often.
  constexpr size_t kRoundsPerGather = 32;
  constexpr size_t kDeferredPerRound = 16;
  std::vector<Event> events;
  for (size_t round = 1;; ++round) {
    events.clear();
    if (!deferred_.empty() || round % kRoundsPerGather == 0) {
      Gather(events);
    } else {
      const gpr_timespec until = timers_.empty() ? gpr_inf_future(GPR_CLOCK_MONOTONIC)
                                                 : ToGrpc(timers_.begin()->second.first);
      Event event;
      const auto next = queue_->AsyncNext(&event.tag, &event.ok, until);
      if (next == grpc::CompletionQueue::SHUTDOWN) return;
      if (next == grpc::CompletionQueue::GOT_EVENT) events.push_back(event);
    }
    for (const Event& event : events) {
      const Tag handle = *static_cast<Tag*>(event.tag);  // A copy, since it may destroy its owner.
      handle(event.ok);
    }
    while (!timers_.empty() && timers_.begin()->second.first.passed()) {
      timers_.extract(timers_.begin()).mapped().second();
    }
    for (size_t left = std::max(kDeferredPerRound, events.size()); left > 0 && !deferred_.empty();
         --left) {
      const Task task = std::move(deferred_.front());
      deferred_.pop_front();
      task();
    }
  }
}

void EventLoop::Gather(std::vector<Event>& events) {
  // A poll reads one socket, which may have had nothing for the queue, such as a ping.
  constexpr int kEmptyPolls = 8;
  for (int empty = 0; empty < kEmptyPolls;) {
    Event event;
    const auto next = queue_->AsyncNext(&event.tag, &event.ok, gpr_time_0(GPR_CLOCK_MONOTONIC));
    if (next == grpc::CompletionQueue::GOT_EVENT) {
      events.push_back(event);
    } else {
      ++empty;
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
