// Expires history and log, and gives their disk back, also on a node that nobody writes to.
#pragma once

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
  absl::Status Expire();
  absl::StatusOr<Watermarks> DueWatermarks(const Database& database) const;
  absl::Status SaveFreshness();
  absl::Status Reclaim(MaintenanceMode mode);
  absl::Status LimitHistory(Database& database, uint64_t most_bytes);
  absl::Status TidyTables(Database& database);

  Core& core_;
  const RetentionOptions retention_;

  absl::Duration saved_fresh_at_ = -absl::InfiniteDuration();  // Used only between commits.

  // Used only by Reclaim, and about one database.
  struct Reclaimed {
    uint64_t database = 0;
    Watermarks watermarks = {};
    uint64_t logged_bytes = 0;  // When a proxy's keys were last compacted.
    uint64_t activity = 0;
    uint64_t tables = 0;           // Changes with them.
    uint64_t oldest_snapshot = 0;  // As of the last look for deleted ranges.
    uint64_t history_bytes = 0;    // What the last cut left, if that was still too much.
    Deadline quiet_at = Deadline::Now();
    Deadline rested = Deadline::Now();
    Deadline warn_at = Deadline::Now();
  } reclaimed_;

  // Apart, so that a long compaction holds up neither the bounds nor the saved age.
  MaintenanceTask expiry_;
  MaintenanceTask reclaim_;
};

}  // namespace qs::internal
