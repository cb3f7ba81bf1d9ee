// Expires history and log, and gives their disk back, also on a node that nobody writes to.
#pragma once

#include <functional>

#include "lib/node/chore.h"
#include "lib/node/core.h"

namespace qs::internal {

class Housekeeper final : public Component {
 public:
  // On a proxy the horizon is where the window starts, `retention.history` is the window, and
  // `horizon_limit` gives the newest index that a replica has reported.
  Housekeeper(Core& core, RetentionOptions retention, std::function<Index()> horizon_limit);

  void Start() override;
  absl::Status Work(Effort effort) override;
  void Stop() override;

 private:
  absl::Status Expire();
  absl::StatusOr<Bounds> DueBounds(const Database& database) const;
  absl::Status SaveFreshness();
  absl::Status Reclaim(Effort effort);
  absl::Status LimitHistory(Database& database, uint64_t most_bytes);
  absl::Status TidyTables(Database& database);

  Core& core_;
  const RetentionOptions retention_;
  const std::function<Index()> horizon_limit_;

  absl::Duration saved_fresh_at_ = -absl::InfiniteDuration();  // Used only between commits.

  // Used only by Reclaim, and about one database.
  struct Reclaimed {
    uint64_t database = 0;
    Bounds bounds = {};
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
  Chore expiry_;
  Chore reclaim_;
};

}  // namespace qs::internal
