// Threads for work that may block.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace qs::program {

// Starts threads as they are needed. Callers bound the queue: the HTTP server has one request in
// progress per connection. Thread-safe.
class WorkerPool {
 public:
  explicit WorkerPool(size_t max_threads) : max_threads_(max_threads) {}
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  // Runs what is queued first.
  ~WorkerPool();

  void Run(std::function<void()> task);

  // Whether a new task would have to wait for a thread.
  bool full();

 private:
  void Work();

  const size_t max_threads_;
  std::mutex mu_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  size_t unfinished_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace qs::program
