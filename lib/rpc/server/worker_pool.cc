#include "lib/rpc/server/worker_pool.h"

#include <algorithm>
#include <utility>

#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal {

absl::Status WorkerPool::Submit(const std::string& caller, Task task) {
  {
    MutexLock lock(mu_);
    if (absl::Status grown = GrowFor(queued_ + 1); !grown.ok() && threads_.empty()) return grown;
    std::list<Task>& queue = queues_[caller];
    if (queue.empty()) turns_.push_back(caller);
    queue.push_back(std::move(task));
    ++queued_;
  }
  submitted_.NotifyOne();
  return absl::OkStatus();
}

void WorkerPool::Stop() {
  MutexLock lock(mu_);
  stopping_ = true;
  submitted_.NotifyAll();
  while (!threads_.empty()) retired_.Wait(mu_);
  if (last_retired_.joinable()) last_retired_.join();
}

void WorkerPool::OnBlocked() {
  MutexLock lock(mu_);
  ++blocked_;
  GrowFor(queued_).IgnoreError();  // The tasks then wait for one of the present threads.
}

void WorkerPool::OnUnblocked() {
  MutexLock lock(mu_);
  --blocked_;
}

size_t WorkerPool::capacity() const { return max_working_ + std::min(blocked_, max_blocked_); }

absl::Status WorkerPool::GrowFor(size_t tasks) {
  if (threads_.size() >= std::min(running_ + tasks, capacity())) return absl::OkStatus();
  Threads added(1);
  QS_ASSIGN_OR_RETURN(added.front(),
                      StartThread(name_, [this, self = added.begin()] { Work(self); }));
  threads_.splice(threads_.end(), added);
  return absl::OkStatus();
}

void WorkerPool::Work(Threads::iterator self) {
  ScopedBlockingCall::Observe(this);
  for (bool ran_one = false; const Task task = Take(self, ran_one); ran_one = true) task();
}

Task WorkerPool::Take(Threads::iterator self, bool ran_one) {
  constexpr absl::Duration kIdleLife = absl::Seconds(5);
  MutexLock lock(mu_);
  if (ran_one) --running_;
  const Deadline idle_until = Deadline::After(kIdleLife);
  while (queued_ == 0 && threads_.size() <= capacity() && !stopping_ &&
         submitted_.Wait(mu_, idle_until)) {
  }
  if (queued_ == 0 || threads_.size() > capacity()) {
    if (last_retired_.joinable()) last_retired_.join();
    last_retired_ = std::move(*self);
    threads_.erase(self);
    submitted_.NotifyOne();  // This thread may have been the one that was woken for a task.
    retired_.NotifyAll();
    return nullptr;
  }
  const auto queue = queues_.find(turns_.front());
  Task task = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) {
    queues_.erase(queue);
  } else {
    turns_.push_back(queue->first);
  }
  turns_.pop_front();
  --queued_;
  ++running_;
  return task;
}

}  // namespace qs::internal
