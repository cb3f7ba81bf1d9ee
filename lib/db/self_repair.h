// Acts on storage faults: resumes writing after a transient one, drops a damaged log, history or
// value cache, and tells damaged data from a disk that only fails for a while.
#pragma once

#include <array>
#include <optional>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"
#include "lib/util/backoff.h"
#include "lib/util/deadline.h"

namespace qs::internal {

class SelfRepair final : public Component {
 public:
  // A table that cannot be read for this long, on a disk that otherwise works, counts as damaged.
  static constexpr absl::Duration kUnreadableFor = absl::Seconds(30);
  // After a compaction has failed, the files are reopened this much later even if it would not fit.
  static constexpr absl::Duration kWaitForRoom = absl::Minutes(1);

  explicit SelfRepair(Core& core);

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override;
  void Stop() override;

 private:
  static constexpr absl::Duration kLongestPause = absl::Minutes(5);

  absl::Status RewriteMarker();
  absl::Status Repair(MaintenanceMode mode);
  absl::Status ClearFailedCompaction(Database& database, MaintenanceMode mode);
  absl::Status VerifySuspectColumns();

  Core& core_;
  uint64_t reported_stopped_ = 0;  // The database's serial. Used only by Repair.
  // Used only by ClearFailedCompaction.
  uint64_t cannot_compact_ = 0;          // The database's serial.
  absl::Duration cannot_compact_since_;  // An uptime.
  Backoff clearing_pauses_{absl::Seconds(1), kLongestPause};
  Deadline next_clearing_ = Deadline::Now();
  // The uptime since which each column has been unreadable. Used only by VerifySuspectColumns.
  std::array<std::optional<absl::Duration>, kColumns> unreadable_since_;
  // Two tasks, so that reading a whole column does not keep writes from resuming.
  MaintenanceTask repair_;
  MaintenanceTask verification_;
};

}  // namespace qs::internal
