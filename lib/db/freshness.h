// How old a node's view of the root may be.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <ctime>

#include "absl/time/time.h"
#include "lib/db/node_context.h"

namespace qs::internal {

// Times are the runtime's Uptime. Thread-safe.
class Freshness {
 public:
  explicit Freshness(const NodeContext& node) : node_(node) {}

  // When the node last had every acknowledged write; minus infinity if that is unknown.
  absl::Duration fresh_at() const {
    if (node_.deposed_by() != 0) return -absl::InfiniteDuration();
    if (node_.sole_root()) return node_.runtime().Uptime();
    const int64_t micros = fresh_at_micros_;
    return micros == kUnknown ? -absl::InfiniteDuration() : absl::Microseconds(micros);
  }
  absl::Duration age() const {
    return node_.sole_root() && node_.deposed_by() == 0 ? absl::ZeroDuration()
                                                        : AgeSince(fresh_at());
  }
  absl::Duration AgeSince(absl::Duration fresh_at) const {
    return std::max(node_.runtime().Uptime() - fresh_at, absl::ZeroDuration());
  }

  // True only if age() is at most `max_age`. It reads a coarse clock, which is several times
  // cheaper than the exact one, so it is also false when the age is close to `max_age`.
  bool IsSurelyWithin(absl::Duration max_age) const {
    if (node_.deposed_by() != 0) return false;
    if (node_.sole_root()) return max_age >= absl::ZeroDuration();
    const int64_t fresh_at = fresh_at_micros_;
    if (fresh_at == kUnknown || !real_clock_) return false;
    if (const int64_t tick = CoarseTick(); tick != tick_.load(std::memory_order_acquire))
        [[unlikely]] {
      NoteTick(tick);
    }
    const int64_t latest = uptime_in_tick_micros_.load(std::memory_order_relaxed);
    return absl::Microseconds(latest + kLongestTickMicros - fresh_at) <= max_age;
  }

  // Ignores a time before the one that it has.
  void Advance(absl::Duration fresh_at) {
    const int64_t micros = absl::ToInt64Microseconds(fresh_at);  // Saturates.
    if (micros > fresh_at_micros_) fresh_at_micros_ = micros;
  }
  // What was known of one generation says nothing of the next.
  void Reset() { fresh_at_micros_ = kUnknown; }

 private:
  static constexpr int64_t kUnknown = INT64_MIN;

  // The kernel's tick is 10 ms at most. The rest is for a timer interrupt that comes late.
  static constexpr int64_t kLongestTickMicros = 100'000;

  // Only its changes matter. It is the date, as the other coarse clock stands still in a suspend.
  static int64_t CoarseTick() {
    timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }
  [[gnu::noinline]] void NoteTick(int64_t tick) const {
    const int64_t now = absl::ToInt64Microseconds(node_.runtime().Uptime());
    int64_t known = uptime_in_tick_micros_;
    while (known < now && !uptime_in_tick_micros_.compare_exchange_weak(known, now)) {
    }
    tick_.store(tick, std::memory_order_release);
  }

  const NodeContext& node_;
  const bool real_clock_ = &node_.runtime() == &Runtime::System();
  std::atomic<int64_t> fresh_at_micros_ = kUnknown;
  // An uptime that was read after the coarse clock had reached `tick_`.
  mutable std::atomic<int64_t> uptime_in_tick_micros_ = 0;
  mutable std::atomic<int64_t> tick_ = 0;
};

}  // namespace qs::internal
