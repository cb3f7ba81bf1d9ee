// A thread that serves one completion queue of a server. gRPC reads a socket on the thread that
// polls, so a call that needs only memory is read, answered and sent without a change of thread.
#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// What runs on it must not block.
class EventLoop {
 public:
  // Every tag of the queue is one of these. It must live until it has been called.
  using Tag = std::function<void(bool ok)>;

  explicit EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue)
      : queue_(std::move(queue)) {}

  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }

  absl::Status Start();
  // Waits for the operations that have been started on the queue. No more may follow.
  void Stop();

  // Thread-safe. The task is dropped if the loop has stopped.
  void Post(Task task);

  // These three are for the loop's own thread. Deferred tasks run in order, a few at a time, and
  // what has arrived from the network runs in between.
  void Defer(Task task) { deferred_.push_back(std::move(task)); }
  TimerId RunAt(Deadline deadline, Task task);
  void CancelTimer(const TimerId& id) { timers_.erase(id); }

 private:
  struct Event {
    void* tag = nullptr;
    bool ok = false;
  };

  void Run();
  // Adds all the events of the queue, and those of some sockets that are ready. Does not wait.
  void Gather(std::vector<Event>& events);
  void RunPosted();

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::thread thread_;
  std::map<TimerId, std::pair<Deadline, Task>> timers_;
  uint64_t timers_made_ = 0;
  std::deque<Task> deferred_;

  Tag on_alarm_ = [this](bool /*ok*/) { RunPosted(); };
  Mutex mu_;
  grpc::Alarm alarm_ ABSL_GUARDED_BY(mu_);  // Set while `posted_` has tasks.
  std::vector<Task> posted_ ABSL_GUARDED_BY(mu_);
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
