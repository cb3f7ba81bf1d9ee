// Named places that the fault campaign counts, and at which it makes a thread pause. Put one in
// each window of a race, and on each path that only a fault leads to. They compile to nothing
// unless QS_TEST_POINTS is defined, which no release build does.
#pragma once

#ifdef QS_TEST_POINTS

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <vector>

namespace qs::internal {

class TestPoint {
 public:
  // Every point in the program, reached or not. The list is complete before main starts.
  static std::vector<TestPoint*>& All() {
    static std::vector<TestPoint*> points;
    return points;
  }

  explicit TestPoint(const char* name) : name_(name) { All().push_back(this); }

  const char* name() const { return name_; }
  uint64_t reached() const { return reached_; }
  void PauseNextThread(int64_t milliseconds) { pause_ms_ = milliseconds; }

  // Relaxed, since a fence here could hide the very race that the point is there to show.
  void Reach() {
    reached_.store(reached_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (pause_ms_.load(std::memory_order_relaxed) == 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(pause_ms_.exchange(0)));
  }

 private:
  const char* const name_;
  std::atomic<uint64_t> reached_ = 0;
  std::atomic<int64_t> pause_ms_ = 0;
};

template <size_t kSize>
struct TestPointName {
  // NOLINTNEXTLINE(google-explicit-constructor): a literal converts to it.
  constexpr TestPointName(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize] = {};
};

template <TestPointName kName>
inline TestPoint test_point{kName.text};

}  // namespace qs::internal

#define QS_TEST_POINT(name) ::qs::internal::test_point<name>.Reach()
#else
#define QS_TEST_POINT(name) static_cast<void>(0)
#endif
