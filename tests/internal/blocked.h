// Shows that work is blocked without giving it a fixed time to finish in.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <functional>
#include <future>
#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "tests/support/data.h"

namespace qs::test {

// Runs `work` on a thread of its own, and waits for it when destroyed.
class Background {
 public:
  explicit Background(std::function<void()> work)
      : running_(std::async(std::launch::async, [this, work = std::move(work)] {
          thread_ = gettid();
          work();
        })) {}

  // Waits until the thread sleeps or has finished.
  void AwaitRest() const {
    EXPECT_TRUE(Eventually([this] { return finished() || asleep(); }));
  }
  void Join() { running_.get(); }

 private:
  bool finished() const {
    return running_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  bool asleep() const {
    std::string stat;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread_) + "/stat"), stat);
    return stat.find(") S ") != std::string::npos;
  }

  std::atomic<pid_t> thread_ = 0;
  std::future<void> running_;
};

}  // namespace qs::test
