// The figures behind Server::CallStats.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "absl/status/status.h"
#include "qs/server.h"

namespace qs::internal {

// One method's calls on one event loop. Only that loop counts, so counting takes no locked
// instruction. Any thread may call AddTo.
class MethodCounters {
 public:
  void Begin() { Add(in_progress_, 1); }
  void NoteOverLimit() { Add(over_limit_, 1); }
  void End(absl::StatusCode code, std::chrono::nanoseconds latency) {
    const auto& bounds = MethodStats::kLatencyMicros;
    const int64_t micros = std::chrono::ceil<std::chrono::microseconds>(latency).count();
    Add(in_progress_, -1);
    Add(by_code_[static_cast<size_t>(code) % kCodes], 1);
    Add(by_latency_[std::ranges::lower_bound(bounds, micros) - bounds.begin()], 1);
    Add(total_micros_, micros);
  }

  void AddTo(MethodStats& stats) const {
    stats.in_progress += in_progress_;
    stats.over_limit += over_limit_;
    stats.total_latency += absl::Microseconds(total_micros_.load());
    for (size_t code = 1; code < kCodes; ++code) {
      const uint64_t errors = by_code_[code];
      if (errors > 0) stats.errors[static_cast<absl::StatusCode>(code)] += errors;
    }
    for (size_t bucket = 0; bucket < by_latency_.size(); ++bucket) {
      const uint64_t calls = by_latency_[bucket];
      stats.latency[bucket] += calls;
      stats.calls += calls;
    }
  }

 private:
  using Count = std::atomic<uint64_t>;
  static constexpr size_t kCodes = static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1;

  static void Add(Count& count, int64_t by) {
    count.store(count.load(std::memory_order_relaxed) + by, std::memory_order_relaxed);
  }

  Count in_progress_ = 0;
  Count over_limit_ = 0;
  Count total_micros_ = 0;
  std::array<Count, kCodes> by_code_{};
  std::array<Count, MethodStats::kLatencyMicros.size() + 1> by_latency_{};
};

}  // namespace qs::internal
