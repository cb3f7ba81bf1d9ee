// Keeps a proxy's values within their limits on disk. It admits new values, and runs the
// compactions that evict others, as lru_eviction.h and sliding_window.h decide.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <string_view>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"
#include "lib/proxy/recency_tracker.h"
#include "qs/proxy.h"

namespace qs::internal {

// Thread-safe.
class Evictor final : public Component {
 public:
  // The size of the files that values are kept in, and of the unflushed values.
  static uint64_t FileBytes(const CacheOptions& options);

  Evictor(Core& core, CacheOptions options, std::unique_ptr<RecencyTracker> tracker);

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override { return eviction_.Run(mode); }
  void Report(NodeStats& stats) override;
  void Stop() override;

  // Before Start. `ask` gives the highest index that a replica has reported; if told to, it first
  // waits for new reports.
  void set_replicas_index(std::function<Index(bool refresh)> ask) {
    replicas_index_ = std::move(ask);
  }

  RecencyTracker& tracker() const { return *tracker_; }
  bool WasRead(uint64_t hash) const { return tracker_->Recall(hash, tracker_->now()).has_value(); }
  const CacheOptions& options() const { return options_; }

  // Whether a value may be stored now. One that has `priority` or is pinned may use the room that
  // is otherwise kept for compactions.
  bool Admit(std::string_view key, uint64_t bytes, uint64_t used_bytes, bool priority);
  // The same for a fetched value, which must also leave room to flush those before it.
  bool AdmitFetched(std::string_view key, uint64_t bytes, const Database& database,
                    uint64_t pending_bytes);
  // False, and counted as not stored, if the value would not fit in an empty cache.
  bool CouldFit(uint64_t bytes);
  // Whether a pinned value would be admitted. If not, makes room where it can.
  bool HasRoomForPinned(uint64_t bytes, uint64_t used_bytes);
  // The room below the soft limit. In a cache that is nearly full, it is the share that a pass
  // would free anyway.
  uint64_t SpareBytes(uint64_t used_bytes) const {
    const uint64_t soft = soft_;
    return used_bytes > soft ? 0 : std::max(soft - used_bytes, soft / 32);
  }
  // Rises whenever a pinned value is refused or evicted.
  uint64_t pinned_losses() const { return pinned_losses_; }

  absl::Status EvictAll();

 private:
  struct Limits {
    uint64_t soft = 0;
    uint64_t hard = 0;

    // Where storing stops, leaving room for the files that a compaction is writing.
    uint64_t ceiling() const { return hard - std::min(hard / 8, (hard - soft) / 2); }
  };

  bool IsPinned(std::string_view key) const;
  // If not, asks for a pass that makes room.
  bool Fits(uint64_t bytes, uint64_t used_bytes, uint64_t limit);
  Limits UpdateLimits(const Database& database);
  absl::Status EnforceLimits(MaintenanceMode mode);
  // Returns whether it found enough to be worth a compaction.
  absl::StatusOr<bool> Pass(Database& database, const Limits& limits, uint64_t refused_bytes,
                            uint64_t pinned_waiting_bytes);
  absl::Status SaveTracker(MaintenanceMode mode);

  Core& core_;
  const CacheOptions options_;
  const std::unique_ptr<RecencyTracker> tracker_;
  std::string tracker_path_;
  std::function<Index(bool refresh)> replicas_index_;

  std::atomic<uint64_t> soft_ = 0;
  std::atomic<uint64_t> ceiling_ = 0;
  std::atomic<uint64_t> hard_ = 0;
  std::atomic<uint64_t> refused_bytes_ = 0;         // The latest value that room could be made for.
  std::atomic<uint64_t> refused_pinned_bytes_ = 0;  // All since the last pass.
  std::atomic<uint64_t> admitted_bytes_ = 0;        // Since eviction last ran.
  std::atomic<bool> evict_all_ = false;

  std::atomic<uint64_t> not_stored_ = 0;
  std::atomic<uint64_t> evictions_ = 0;
  std::atomic<uint64_t> passes_ = 0;
  std::atomic<uint64_t> pinned_losses_ = 0;
  std::atomic<uint64_t> values_held_ = UINT32_MAX;  // At the last pass.

  // Used only by eviction.
  double disk_per_byte_ = 1.25;  // After the last pass, when the files held no garbage.
  struct CacheState {
    uint64_t value_bytes = 0;
    Index window_start = 0;
    bool at_hard_limit = false;

    bool operator==(const CacheState&) const = default;
  } no_progress_in_;  // The state in which a pass last found nothing to do.
  Deadline rest_until_ = Deadline::Now();

  // Used only by saving.
  uint64_t saved_hash_ = 0;
  Deadline save_at_ = Deadline::Now();

  MaintenanceTask eviction_;
  MaintenanceTask saving_;
};

}  // namespace qs::internal
