// Builds the key filter, builds it again as keys come and go, and saves it for the next start.
#pragma once

#include <atomic>
#include <optional>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"
#include "lib/db/saved_filter.h"

namespace qs::internal {

class FilterBuilder final : public Component {
 public:
  explicit FilterBuilder(Core& core);

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override { return task_.Run(mode); }
  void Report(NodeStats& stats) override { stats.filter_rebuilds = rebuilds_; }
  void Stop() override;

 private:
  // Where the filter on disk stands.
  struct Checkpoint {
    uint64_t database = 0;  // Its serial.
    Head head = {};
    Deadline rested = Deadline::Now();
    bool stale = false;  // The save failed, or the filter has been rebuilt since.
  };

  absl::Status Keep(MaintenanceMode mode);
  absl::Status RebuildIfDue(const std::shared_ptr<Database>& database, MaintenanceMode mode)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // From `saved` and the log, or else from every key.
  absl::Status Rebuild(const std::shared_ptr<Database>& database,
                       const std::optional<SavedFilter>& saved);
  absl::Status AddAllKeys(const View& view, BloomFilter& filter) const;
  absl::Status PrepareForCrash(const Database& database) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool SaveIsDue(const Database& database, const BloomFilter& filter) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Save() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Core& core_;
  const std::shared_ptr<LogHolds::Hold> hold_;  // On the entries that the saved filter lacks.
  std::atomic<uint64_t> rebuilds_ = 0;
  Mutex mu_;
  bool looked_for_saved_ ABSL_GUARDED_BY(mu_) = false;
  Index index_seen_ ABSL_GUARDED_BY(mu_) = 0;
  Deadline rested_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  Checkpoint checkpoint_ ABSL_GUARDED_BY(mu_);
  MaintenanceTask task_;
};

}  // namespace qs::internal
