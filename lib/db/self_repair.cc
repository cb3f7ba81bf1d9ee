#include "lib/db/self_repair.h"

#include <algorithm>
#include <utility>

namespace qs::internal {

SelfRepair::SelfRepair(Core& core)
    : core_(core),
      repair_(core, "resuming writes", [this](MaintenanceMode mode) { return Repair(mode); }),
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

absl::Status SelfRepair::RewriteMarker() {
  return core_.db().ChangeMarker([](Directory& directory, const Database& /*current*/) {
    return directory.Commit(directory.marker());
  });
}

absl::Status SelfRepair::Repair(MaintenanceMode mode) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  Health& health = database->engine().health();
  // This frees the room that a failed switch still takes, which the next one may need.
  if (database->directory().marker_in_doubt()) RewriteMarker().IgnoreError();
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
  return damaged || !writable.ok() ? core_.db().Reopen(*database)
                                   : ClearFailedCompaction(*database, mode);
}

// Reopening reloads what the node holds in memory. So it grows rarer if compactions go on failing,
// and it waits for room for the one that failed. That wait has an end, because meanwhile RocksDB
// also refuses compactions that would free space.
absl::Status SelfRepair::ClearFailedCompaction(Database& database, MaintenanceMode mode) {
  const std::optional<FailedCompaction> failed =
      database.engine().health().last_failed_compaction();
  if (!failed) return absl::OkStatus();
  const absl::Duration now = core_.runtime().Uptime();
  if (std::exchange(cannot_compact_, database.serial()) != database.serial()) {
    cannot_compact_since_ = now;
  }
  if (mode == MaintenanceMode::kPaced && !next_clearing_.passed()) return absl::OkStatus();
  const uint64_t wanted = now - cannot_compact_since_ < kWaitForRoom ? failed->input_bytes : 0;
  QS_ASSIGN_OR_RETURN(const uint64_t free_bytes, database.directory().FreeBytes());
  if (free_bytes < wanted + database.RoomToReopen()) return absl::OkStatus();
  // A reopening that fails would stop writes, so it waits until the disk takes a new file.
  if (!RewriteMarker().ok()) return absl::OkStatus();
  if (next_clearing_.elapsed() > kLongestPause) clearing_pauses_.Reset();
  next_clearing_ = Deadline::After(clearing_pauses_.Next());
  core_.Log(LogLevel::kWarning,
            "reopening the files after a failed compaction: " + Message(failed->cause));
  return core_.db().Reopen(database);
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
