// The data at one index, kept for a scan, a snapshot or a watcher's contents.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "lib/db/core.h"

namespace qs::internal {

// A view keeps on disk what is overwritten or deleted after it. So it ends when nobody has used it
// for kLongestPause and more than kPinnedBytes, or a quarter of the data if that is more, has been
// replaced since it began. Thread-safe.
class PinnedView {
 public:
  static constexpr absl::Duration kLongestPause = absl::Seconds(30);
  static constexpr uint64_t kPinnedBytes = uint64_t{256} << 20;

  PinnedView(std::shared_ptr<Core> core, View view);

  Core& core() const { return *core_; }
  Index index() const { return index_; }
  // OutOfRange once the view has ended. Hold the result only for the length of one call.
  absl::StatusOr<std::shared_ptr<View>> Use();
  // Counts as a use, for a read that needs no disk and cannot afford a look at the clock. False
  // once the view has expired.
  bool Touch() {
    if (!touched_.load(std::memory_order_relaxed)) touched_.store(true, std::memory_order_relaxed);
    return !expired_.load(std::memory_order_relaxed);
  }

 private:
  // Whether it has ended now.
  bool Expire(const Database& database);
  int64_t UptimeSeconds() const { return absl::ToInt64Seconds(core_->runtime().Uptime()); }

  const std::shared_ptr<Core> core_;
  const Index index_;
  const uint64_t replaced_before_;
  std::atomic<int64_t> used_at_seconds_;
  std::atomic<bool> touched_ = false;  // Since Expire last looked.
  std::atomic<bool> expired_ = false;
  HandleRegistry::Handle<View> view_;  // Last, since Expire may be called for as long as it lives.
};

}  // namespace qs::internal
