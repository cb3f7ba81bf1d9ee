// A component's periodic work.
#pragma once

#include <functional>
#include <utility>

#include "lib/db/core.h"
#include "lib/util/logging.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Runs `work` in the background and on demand, one run at a time, and logs each new failure.
class MaintenanceTask {
 public:
  MaintenanceTask(Core& core, const char* name, std::function<absl::Status(MaintenanceMode)> work)
      : core_(core),
        name_(name),
        work_(std::move(work)),
        periodic_(core.runtime(), absl::Milliseconds(500),
                  [this] { Run(MaintenanceMode::kPaced).IgnoreError(); }) {}

  absl::Status Run(MaintenanceMode mode) {
    // A mutex is not fair, so runs that follow one another without a break could keep a caller of
    // Compact out for ever. Whoever waits holds this one, which stops the next run from starting.
    next_in_line_.Lock();
    MutexLock lock(mu_);
    next_in_line_.Unlock();
    if (core_.closed()) return ClosedError();
    if (mode == MaintenanceMode::kPaced && !retry_at_.passed()) return absl::OkStatus();
    const Deadline start = Deadline::Now();
    absl::Status status = work_(mode);
    // Backs off in proportion to the run's length, so that a failure that takes long to reach, such
    // as a damaged table, does not keep the disk busy.
    if (!status.ok()) retry_at_ = Deadline::After(10 * start.elapsed());
    if (changes_.IsNew(status) && !status.ok() && !absl::IsCancelled(status)) {
      core_.Log(LogLevel::kWarning, Message(Annotate(status, name_)));
    }
    return status;
  }

  void Request() { periodic_.Request(); }
  void Stop() { periodic_.Stop(); }

 private:
  Core& core_;
  const char* const name_;
  const std::function<absl::Status(MaintenanceMode)> work_;
  Mutex next_in_line_;
  Mutex mu_;
  StatusChanges changes_ ABSL_GUARDED_BY(mu_){absl::Minutes(1)};
  Deadline retry_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  PeriodicTask periodic_;
};

}  // namespace qs::internal
