// A component's periodic work.
#pragma once

#include <functional>
#include <utility>

#include "lib/db/core.h"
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
        job_(core.runtime(), absl::Milliseconds(500),
             [this] { Run(MaintenanceMode::kPaced).IgnoreError(); }) {}

  absl::Status Run(MaintenanceMode mode) {
    MutexLock lock(mu_);
    if (core_.closed()) return ClosedError();
    if (mode == MaintenanceMode::kPaced && !retry_at_.passed()) return absl::OkStatus();
    const Deadline start = Deadline::Now();
    absl::Status status = work_(mode);
    if (!status.ok()) {
      // A fault that takes long to reach, such as a damaged table, must not keep the disk busy.
      retry_at_ = Deadline::After(10 * start.elapsed());
      // One fault may be worded anew each time, as when the message names a new file.
      const bool news = status.code() != last_.code() || (status != last_ && quiet_until_.passed());
      if (news && !absl::IsCancelled(status)) {
        quiet_until_ = Deadline::After(absl::Minutes(1));
        core_.Log(LogLevel::kWarning, Message(Annotate(status, name_)));
      }
    }
    last_ = status;
    return status;
  }

  void Request() { job_.Request(); }
  void Stop() { job_.Stop(); }

 private:
  Core& core_;
  const char* const name_;
  const std::function<absl::Status(MaintenanceMode)> work_;
  Mutex mu_;
  absl::Status last_ ABSL_GUARDED_BY(mu_);
  Deadline retry_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  Deadline quiet_until_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  PeriodicTask job_;
};

}  // namespace qs::internal
