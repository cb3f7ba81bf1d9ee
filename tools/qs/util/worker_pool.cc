#include "util/worker_pool.h"

#include <algorithm>
#include <utility>

namespace qs::program {

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mu_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Run(std::function<void()> task) {
  {
    const std::lock_guard lock(mu_);
    queue_.push_back(std::move(task));
    ++unfinished_;
    if (threads_.size() < std::min(unfinished_, max_threads_)) {
      threads_.emplace_back([this] { Work(); });
    }
  }
  changed_.notify_one();
}

bool WorkerPool::full() {
  const std::lock_guard lock(mu_);
  return unfinished_ >= max_threads_;
}

void WorkerPool::Work() {
  std::unique_lock lock(mu_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    lock.lock();
    --unfinished_;
  }
}

}  // namespace qs::program
