// Expires history and log, and gives their disk back, also on a node that nobody writes to.
#pragma once

#include <atomic>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"

namespace qs::internal {

class RetentionTask final : public Component {
 public:
  // On a proxy, `retention.history` is the length of the sliding window.
  RetentionTask(Core& core, RetentionOptions retention);

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override;
  void Stop() override;

 private:
  bool promoted() const { return core_.role() != core_.core_options().role; }
  RetentionOptions retention() const;
  absl::Status Expire();
  absl::StatusOr<Watermarks> DueWatermarks(const Database& database) const;
  void RememberPromotion(const Database& database);
  absl::Status SaveFreshness();
  absl::Status Reclaim(MaintenanceMode mode);
  absl::Status LimitHistory(Database& database, uint64_t max_bytes);
  absl::Status CompactSparseTables(Database& database);

  Core& core_;
  const RetentionOptions retention_;  // As the node was opened.
  std::atomic<bool> promotion_remembered_ = false;

  absl::Duration saved_fresh_at_ = -absl::InfiniteDuration();  // Used only between commits.

  // What Reclaim has last done to the database with this serial. Only Reclaim uses it.
  struct CompactionState {
    uint64_t database = 0;
    Watermarks watermarks = {};
    uint64_t logged_bytes = 0;  // When a proxy's keys were last compacted.
    uint64_t activity = 0;
    uint64_t tables = 0;           // Changes whenever the set of tables does.
    uint64_t oldest_snapshot = 0;  // As of the last look for deleted ranges.
    uint64_t history_bytes = 0;  // The size of history, if the last compaction could not shrink it.
    Deadline idle_at = Deadline::Now();
    Deadline next_compaction_at = Deadline::Now();
    Throttle warnings{absl::Minutes(10)};
  } compaction_;

  // Two tasks, so that a long compaction delays neither expiry nor saving the freshness.
  MaintenanceTask expiry_;
  MaintenanceTask reclaim_;
};

}  // namespace qs::internal
