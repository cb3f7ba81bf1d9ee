#include "util/worker_pool.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <utility>

namespace qs::program {

WorkerPool::WorkerPool(size_t max_threads)
    : max_threads_(max_threads), queue_(std::make_unique<boost::asio::io_context>()) {
  queue_->get_executor().on_work_started();  // Keeps idle threads from returning.
}

WorkerPool::~WorkerPool() {
  queue_->get_executor().on_work_finished();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Run(std::function<void()> task) {
  const size_t wanted_threads = std::min(++unfinished_, max_threads_);
  boost::asio::post(*queue_, [this, task = std::move(task)] {
    task();
    --unfinished_;
  });
  const std::lock_guard lock(mu_);
  while (threads_.size() < wanted_threads) threads_.emplace_back([this] { queue_->run(); });
}

}  // namespace qs::program
