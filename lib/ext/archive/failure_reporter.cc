#include "lib/ext/archive/failure_reporter.h"

#include "lib/util/status.h"

namespace qs::internal {

void FailureReporter::Note(const absl::Status& status) {
  if (absl::IsCancelled(status)) return;
  failures_ += status.ok() ? 0 : 1;
  failing_ = !status.ok();
  if (!changes_.IsNew(status)) return;
  core_.Log(status.ok() ? LogLevel::kInfo : LogLevel::kWarning,
            status.ok() ? activity_ + " works again" : Message(Annotate(status, activity_)));
}

void FailureReporter::Report(NodeStats& stats) const {
  stats.archive_failures += failures_;
  if (failing()) stats.archive_failing = 1;
}

}  // namespace qs::internal
