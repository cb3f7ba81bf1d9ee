// Acts on storage faults: resumes writing after a transient one, drops a damaged log, history or
// value cache, and tells damaged data from a disk that only fails for a while.
#pragma once

#include <array>
#include <optional>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"

namespace qs::internal {

class SelfRepair final : public Component {
 public:
  // A table that cannot be read for this long, on a disk that otherwise works, counts as damaged.
  static constexpr absl::Duration kUnreadableFor = absl::Seconds(30);

  explicit SelfRepair(Core& core);

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override;
  void Stop() override;

 private:
  absl::Status Repair();
  absl::Status VerifySuspectColumns();

  Core& core_;
  uint64_t reported_stopped_ = 0;  // The database's serial. Used only by Repair.
  // The uptime since which each column has been unreadable. Used only by VerifySuspectColumns.
  std::array<std::optional<absl::Duration>, kColumns> unreadable_since_;
  // Two tasks, so that reading a whole column does not keep writes from resuming.
  MaintenanceTask repair_;
  MaintenanceTask verification_;
};

}  // namespace qs::internal
