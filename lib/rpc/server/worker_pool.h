// Threads for the parts of calls that may wait for the disk.
#pragma once

#include <cstddef>
#include <deque>
#include <list>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "lib/util/blocking_call.h"
#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Callers take turns, one task each, so one that queues many tasks delays only itself. Threads
// start when they are needed and end when they are idle. Thread-safe.
class WorkerPool final : private ScopedBlockingCall::Observer {
 public:
  // At most `max_working` tasks run at once, besides up to `max_blocked` that are in a
  // ScopedBlockingCall. `name` is as for StartThread.
  WorkerPool(const char* name, size_t max_working, size_t max_blocked)
      : name_(name), max_working_(max_working), max_blocked_(max_blocked) {}
  ~WorkerPool() { Stop(); }

  // Fails, and drops the task, if the pool has no thread and cannot start one.
  absl::Status Submit(const std::string& caller, Task task);
  // Waits for the tasks that were submitted. No more may follow.
  void Stop();

 private:
  using Threads = std::list<std::thread>;

  void OnBlocked() override;
  void OnUnblocked() override;

  size_t capacity() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Adds a thread if `tasks` waiting tasks need one, and there is room for it.
  absl::Status GrowFor(size_t tasks) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Work(Threads::iterator self);
  // Waits for a task. Returns null, having retired the thread, if it should end instead.
  Task Take(Threads::iterator self, bool ran_one);

  const char* const name_;
  const size_t max_working_;
  const size_t max_blocked_;

  Mutex mu_;
  CondVar submitted_;
  CondVar retired_;
  absl::flat_hash_map<std::string, std::list<Task>> queues_ ABSL_GUARDED_BY(mu_);
  std::deque<std::string> turns_ ABSL_GUARDED_BY(mu_);  // The callers that have tasks queued.
  size_t queued_ ABSL_GUARDED_BY(mu_) = 0;
  size_t running_ ABSL_GUARDED_BY(mu_) = 0;  // Includes the blocked.
  size_t blocked_ ABSL_GUARDED_BY(mu_) = 0;
  Threads threads_ ABSL_GUARDED_BY(mu_);
  std::thread last_retired_ ABSL_GUARDED_BY(mu_);  // The next to retire joins it.
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
