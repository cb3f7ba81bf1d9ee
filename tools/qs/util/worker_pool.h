// Threads for work that may block.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace boost::asio {
class io_context;
}

namespace qs::program {

// Runs an Asio queue on threads that start as they are needed; asio::thread_pool would start them
// all at once. Callers bound the queue: the HTTP server has one request in progress per connection.
// Thread-safe.
class WorkerPool {
 public:
  explicit WorkerPool(size_t max_threads);
  // Runs what is queued first.
  ~WorkerPool();

  void Run(std::function<void()> task);

  // Whether a new task would have to wait for a thread.
  bool full() const { return unfinished_ >= max_threads_; }

 private:
  const size_t max_threads_;
  const std::unique_ptr<boost::asio::io_context> queue_;
  std::atomic<size_t> unfinished_ = 0;
  std::mutex mu_;  // Guards `threads_`.
  std::vector<std::thread> threads_;
};

}  // namespace qs::program
