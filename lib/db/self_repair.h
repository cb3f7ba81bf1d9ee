// Acts on the faults that a node's storage has met: resumes writing after any that passes, drops
// damaged log, history or cached values, and tells damaged data from a disk's passing trouble.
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
  absl::Status Mend();
  absl::Status ExamineSuspects();

  Core& core_;
  uint64_t reported_stopped_ = 0;  // The database's serial. Used only by Mend.
  // By uptime. Used only by ExamineSuspects.
  std::array<std::optional<absl::Duration>, kColumns> unreadable_since_;
  // Apart, so that reading a whole column does not keep writes from resuming.
  MaintenanceTask mending_;
  MaintenanceTask examining_;
};

}  // namespace qs::internal
