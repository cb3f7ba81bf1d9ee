#include "lib/db/self_repair.h"

#include <algorithm>
#include <utility>

namespace qs::internal {

SelfRepair::SelfRepair(Core& core)
    : core_(core),
      repair_(core, "resuming writes", [this](MaintenanceMode /*mode*/) { return Repair(); }),
      verification_(core, "checking tables",
                    [this](MaintenanceMode /*mode*/) { return VerifySuspectColumns(); }) {}

void SelfRepair::Start() {
  repair_.Request();
  verification_.Request();
}

absl::Status SelfRepair::Work(MaintenanceMode mode) {
  verification_.Run(mode).IgnoreError();
  return repair_.Run(mode);
}

void SelfRepair::Stop() {
  verification_.Stop();
  repair_.Stop();
}

absl::Status SelfRepair::Repair() {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  Health& health = database->engine().health();
  // This frees the room that a failed switch still takes, which the next one may need.
  if (database->directory().marker_in_doubt()) {
    core_.db()
        .ChangeMarker([](Directory& directory, const Database& /*current*/) {
          return directory.Commit(directory.marker());
        })
        .IgnoreError();
  }
  database->directory().RetryRemovals();
  if (SyncRecord* const record = database->engine().sync_record()) {
    record->SyncIfChanged().IgnoreError();  // The next write will meet the same fault.
  }
  if (health.data_damaged()) {
    core_.db().ReportDamage();
    return absl::OkStatus();
  }

  const absl::Status writable = health.writable();
  if (!writable.ok() &&
      std::exchange(reported_stopped_, database->serial()) != database->serial()) {
    core_.Log(LogLevel::kError, "cannot apply writes, and goes on serving: " + Message(writable));
  }
  const bool damaged = std::ranges::any_of(
      database->layout().columns(), [&](Column column) { return !health.damage(column).ok(); });
  return damaged || !writable.ok() ? core_.db().Reopen(*database) : absl::OkStatus();
}

absl::Status SelfRepair::VerifySuspectColumns() {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  Engine& engine = database->engine();
  absl::Status faults;
  for (const Column column : database->layout().columns()) {
    std::optional<absl::Duration>& since = unreadable_since_[static_cast<size_t>(column)];
    if ((!engine.health().TakeSuspicion(column) && !since) ||
        !engine.health().damage(column).ok()) {
      continue;
    }
    const absl::Status status = engine.VerifyTables(column, [this] { return core_.closed(); });
    if (!IsDiskFault(status)) {
      since.reset();
      continue;
    }
    faults.Update(status);
    const absl::Duration now = core_.runtime().Uptime();
    // While the disk cannot even write the sync record, the fault is the disk's and not the
    // table's.
    if (!since || engine.sync_record() == nullptr || !engine.sync_record()->Rewrite().ok()) {
      since = now;
    } else if (now - *since >= kUnreadableFor) {
      since.reset();
      engine.health()
          .Note(column, absl::DataLossError("a file cannot be read: " + Message(status)))
          .IgnoreError();
    }
  }
  return faults;
}

}  // namespace qs::internal
