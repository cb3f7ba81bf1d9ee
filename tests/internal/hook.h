// Forces a race by running one operation in the middle of another.
#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>

namespace qs::test {

// A place where the library calls out to the test, such as a sync. Thread-safe.
class Hook {
 public:
  using Step = std::function<void()>;

  // Runs `outer`, and `inner` when this thread first gets here. Throws if it never does, so a race
  // that is no longer forced fails its test.
  void Interrupt(const Step& outer, const Step& inner) {
    Run(std::this_thread::get_id(), outer, inner);
  }
  // The same for whichever thread gets here first. `outer` must wait for that thread's work.
  void InterruptAnyThread(const Step& outer, const Step& inner) { Run(std::nullopt, outer, inner); }

  void Reach() {
    std::packaged_task<void()> inner;
    {
      const std::lock_guard lock(mu_);
      if (!thread_ || *thread_ == std::this_thread::get_id()) inner.swap(inner_);
    }
    // On a thread of its own, since one thread cannot be inside RocksDB twice.
    if (inner.valid()) std::thread(std::move(inner)).join();
  }

 private:
  void Run(std::optional<std::thread::id> thread, const Step& outer, const Step& inner) {
    std::packaged_task<void()> outer_task(outer);
    std::future<void> inner_done;
    {
      const std::lock_guard lock(mu_);
      thread_ = thread;
      inner_ = std::packaged_task<void()>(inner);
      inner_done = inner_.get_future();
    }
    outer_task();
    {
      const std::lock_guard lock(mu_);
      if (std::exchange(inner_, {}).valid()) inner_done = {};
    }
    if (inner_done.valid()) inner_done.wait();
    outer_task.get_future().get();
    if (!inner_done.valid()) throw std::runtime_error("the operation never reached the hook");
    inner_done.get();
  }

  std::mutex mu_;
  std::optional<std::thread::id> thread_;
  std::packaged_task<void()> inner_;
};

}  // namespace qs::test
