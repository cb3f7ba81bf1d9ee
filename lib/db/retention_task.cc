#include "lib/db/retention_task.h"

#include <algorithm>
#include <utility>

#include "lib/db/retention.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kIdleAfter = absl::Seconds(2);
constexpr uint64_t kNegligibleBytes = uint64_t{32} << 10;

// A compaction pays once a quarter of what it would rewrite has expired.
bool WorthCompacting(Index compacted, Index expired, Index newest) {
  return expired > compacted && expired - compacted >= (newest - compacted) / 4;
}

}  // namespace

RetentionTask::RetentionTask(Core& core, RetentionOptions retention)
    : core_(core),
      retention_(retention),
      expiry_(core, "expiring history", [this](MaintenanceMode /*mode*/) { return Expire(); }),
      reclaim_(core, "compacting", [this](MaintenanceMode mode) { return Reclaim(mode); }) {}

void RetentionTask::Start() {
  // A restart alone is no reason to compact a proxy's keys again.
  if (const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Current();
      database.ok()) {
    compaction_ = {(*database)->serial(), {}, (*database)->head().logged_bytes};
    if (!(*database)->layout().separated()) RememberRetention((*database)->directory(), retention_);
  }
  expiry_.Request();
  reclaim_.Request();
}

absl::Status RetentionTask::Work(MaintenanceMode mode) {
  QS_RETURN_IF_ERROR(expiry_.Run(mode));
  return reclaim_.Run(mode);
}

void RetentionTask::Stop() {
  expiry_.Stop();
  reclaim_.Stop();
  // Both are optional. They let the next start know the data's age, and skip replaying a long
  // write-ahead log.
  SaveFreshness().IgnoreError();
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Current();
  if (database.ok()) RememberPromotion(**database);
  if (database.ok() && (*database)->unflushed_bytes() > (uint64_t{1} << 20)) {
    (*database)->Flush().IgnoreError();
  }
}

RetentionOptions RetentionTask::retention() const {
  return promoted() ? RetentionOncePromoted(retention_) : retention_;
}

absl::StatusOr<Watermarks> RetentionTask::DueWatermarks(const Database& database) const {
  const absl::Time now = core_.runtime().Wall();
  const ValueSource* const source = core_.value_source();
  const Index limit = source != nullptr ? source->newest_fetchable_index() : UINT64_MAX;
  const RetentionOptions usual = this->retention();
  const RetentionOptions retention = RetentionUnderDiskPressure(usual, database).value_or(usual);
  Watermarks watermarks = database.watermarks();
  QS_ASSIGN_OR_RETURN(const Index aged,
                      database.WalkCommitTimes(watermarks.expired, [&](const CommitTime& commit) {
                        return commit.after < limit && commit.OlderThan(retention.history, now);
                      }));
  // The limit may lie among the entries of one commit.
  watermarks.expired = std::max(watermarks.expired, std::min(aged, limit));

  // Reads the head before the holds. A hold that is taken in between needs only entries beyond this
  // head, which are not trimmed here.
  const Head head = database.head();
  const Index held = core_.log_holds().Lowest().value_or(head.index);
  QS_ASSIGN_OR_RETURN(
      watermarks.log_trimmed,
      database.WalkCommitTimes(watermarks.log_trimmed, [&](const CommitTime& commit) {
        if (commit.index > head.index) return false;
        const uint64_t bytes = head.logged_bytes - commit.logged_before;
        const uint64_t excess = bytes - std::min(bytes, retention.log_bytes);
        if (commit.index > held) return excess > retention.log_hold_bytes;
        return excess > 0 || commit.OlderThan(retention.log_age, now);
      }));
  return watermarks;
}

absl::Status RetentionTask::Expire() {
  for (const std::string& name : core_.topology().children().TakeLost()) {
    core_.Log(LogLevel::kWarning,
              fmt::format("lost the follower {}: it is down, is cut off or has another parent",
                          Quote(name)));
  }
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  RememberPromotion(*database);
  QS_RETURN_IF_ERROR(SaveFreshness());
  QS_ASSIGN_OR_RETURN(const Watermarks watermarks, DueWatermarks(*database));
  return database->RaiseWatermarks(watermarks);
}

void RetentionTask::RememberPromotion(const Database& database) {
  if (promoted() && !promotion_remembered_.exchange(true)) {
    RememberRetention(database.directory(), retention());
  }
}

absl::Status RetentionTask::SaveFreshness() {
  if (core_.sole_root()) return absl::OkStatus();
  return core_.db().BetweenCommits([this](Database& database) -> absl::Status {
    const absl::Duration fresh_at = core_.freshness().fresh_at();
    if (fresh_at == -absl::InfiniteDuration() || fresh_at == saved_fresh_at_) {
      return absl::OkStatus();
    }
    const SavedFreshness freshness{core_.runtime().Wall() - core_.freshness().AgeSince(fresh_at),
                                   fresh_at};
    Engine::WriteSet writes(database.engine());
    writes.Put(Column::kMeta, SavedFreshness::kKey, freshness.Encode());
    QS_RETURN_IF_ERROR(database.WriteUnsynced(writes));
    saved_fresh_at_ = fresh_at;
    return absl::OkStatus();
  });
}

absl::Status RetentionTask::Reclaim(MaintenanceMode mode) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  Engine& engine = database->engine();
  // Skips a database that cannot write or has damaged data, which SelfRepair reports. A compaction
  // that met the damage would stop all writes.
  if (mode == MaintenanceMode::kPaced &&
      (!engine.CheckWritable().ok() || engine.health().data_damaged())) {
    return absl::OkStatus();
  }
  const Head head = database->head();
  CompactionState& last = compaction_;
  if (last.database != database->serial()) last = {database->serial()};
  const uint64_t activity = head.index + database->unflushed_value_bytes();
  if (std::exchange(last.activity, activity) != activity)
    last.idle_at = Deadline::After(kIdleAfter);
  const std::optional<RetentionOptions> tight = RetentionUnderDiskPressure(retention_, *database);
  QS_RETURN_IF_ERROR(LimitHistory(*database, tight.value_or(retention_).history_bytes));
  if (mode == MaintenanceMode::kPaced && !last.next_compaction_at.passed() && !tight)
    return absl::OkStatus();

  const Watermarks watermarks = database->watermarks();
  const bool everything = mode == MaintenanceMode::kEverything;
  const bool idle = last.idle_at.passed();
  const bool history = !database->layout().separated() &&
                       WorthCompacting(last.watermarks.expired, watermarks.expired, head.index);
  const bool log = WorthCompacting(last.watermarks.log_trimmed, watermarks.log_trimmed, head.index);
  // Keys that came through the log take far more room than compacted ones.
  const bool keys = database->layout().separated() && idle &&
                    head.logged_bytes - last.logged_bytes >
                        std::max(kNegligibleBytes, engine.TableBytes(Column::kData) / 2);
  if (everything || (idle && database->unflushed_bytes() > kNegligibleBytes)) {
    QS_RETURN_IF_ERROR(database->Flush());
  }
  if (everything || history) {
    QS_RETURN_IF_ERROR(engine.Compact(Column::kHistory));
    last.watermarks.expired = watermarks.expired;
  }
  if (everything || log) {
    QS_RETURN_IF_ERROR(engine.Compact(Column::kLog, LogKey(watermarks.log_trimmed)));
    last.watermarks.log_trimmed = watermarks.log_trimmed;
  }
  if (everything || keys) {
    QS_RETURN_IF_ERROR(engine.Compact(Column::kData));
    last.logged_bytes = head.logged_bytes;
  }
  QS_RETURN_IF_ERROR(CompactSparseTables(*database));
  if (!everything && !history && !log) return absl::OkStatus();
  last.next_compaction_at = Deadline::After(kIdleAfter);
  return engine.Compact(Column::kMeta);
}

absl::Status RetentionTask::LimitHistory(Database& database, uint64_t max_bytes) {
  Engine& engine = database.engine();
  const uint64_t bytes = engine.TableBytes(Column::kHistory);
  if (bytes <= max_bytes || bytes == compaction_.history_bytes) return absl::OkStatus();
  // Cuts to three quarters of the limit, so that many writes pass before the next compaction.
  QS_ASSIGN_OR_RETURN(const Index start, HistoryStartLeaving(max_bytes / 4 * 3, database, core_));
  if (start > database.history_start() && compaction_.warnings.Allow()) {
    core_.Log(LogLevel::kWarning,
              fmt::format("history expires early, up to index {}, because {}", start,
                          max_bytes < retention_.history_bytes ? "the disk is nearly full"
                                                               : "it is over its byte limit"));
  }
  QS_RETURN_IF_ERROR(database.RaiseWatermarks({.expired = start}));
  QS_RETURN_IF_ERROR(engine.Compact(Column::kHistory));
  compaction_.watermarks.expired = start;
  // If an open snapshot has kept the tables from shrinking, this is tried again only after a flush.
  compaction_.history_bytes = engine.TableBytes(Column::kHistory) == bytes ? bytes : 0;
  return absl::OkStatus();
}

absl::Status RetentionTask::CompactSparseTables(Database& database) {
  Engine& engine = database.engine();
  uint64_t tables = 0;
  for (const Column column : database.layout().columns()) tables += engine.TablesVersion(column);
  const uint64_t oldest_snapshot = engine.OldestSnapshot();
  if (tables == compaction_.tables && oldest_snapshot == compaction_.oldest_snapshot) {
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(engine.CompactDeletedRanges(Column::kData));
  QS_RETURN_IF_ERROR(engine.CompactDeletedRanges(Column::kValues));
  QS_RETURN_IF_ERROR(engine.CompactDeletedRanges(Column::kMeta));  // For the expiry index.
  QS_RETURN_IF_ERROR(engine.MergeSmallTables());
  compaction_.tables = tables;
  compaction_.oldest_snapshot = oldest_snapshot;
  return absl::OkStatus();
}

}  // namespace qs::internal
