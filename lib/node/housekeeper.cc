#include "lib/node/housekeeper.h"

#include <algorithm>
#include <utility>

#include "lib/node/retention.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kQuiet = absl::Seconds(2);
constexpr uint64_t kNegligibleBytes = uint64_t{32} << 10;

// A compaction pays once a quarter of what it would rewrite has expired.
bool WorthCompacting(Index compacted, Index expired, Index newest) {
  return expired > compacted && expired - compacted >= (newest - compacted) / 4;
}

}  // namespace

Housekeeper::Housekeeper(Core& core, RetentionOptions retention,
                         std::function<Index()> horizon_limit)
    : core_(core),
      retention_(retention),
      horizon_limit_(std::move(horizon_limit)),
      expiry_(core, "expiring history", [this](Effort /*effort*/) { return Expire(); }),
      reclaim_(core, "compacting", [this](Effort effort) { return Reclaim(effort); }) {}

void Housekeeper::Start() {
  // A restart alone is no reason to compact a proxy's keys again.
  if (const absl::StatusOr<std::shared_ptr<Database>> database = core_.database(); database.ok()) {
    reclaimed_ = {(*database)->serial(), {}, (*database)->head().logged_bytes};
    if (!(*database)->proxy()) RememberRetention((*database)->directory(), retention_);
  }
  expiry_.Request();
  reclaim_.Request();
}

absl::Status Housekeeper::Work(Effort effort) {
  QS_RETURN_IF_ERROR(expiry_.Run(effort));
  return reclaim_.Run(effort);
}

void Housekeeper::Stop() {
  expiry_.Stop();
  reclaim_.Stop();
  // Both only help the next start: it knows its age, and has no write-ahead log to replay.
  SaveFreshness().IgnoreError();
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.database();
  if (database.ok() && (*database)->unflushed_bytes() > (uint64_t{1} << 20)) {
    (*database)->Flush().IgnoreError();
  }
}

absl::StatusOr<Bounds> Housekeeper::DueBounds(const Database& database) const {
  const absl::Time now = core_.clock().Wall();
  const Index limit = horizon_limit_ ? horizon_limit_() : UINT64_MAX;
  const RetentionOptions retention = Tightened(retention_, database).value_or(retention_);
  Bounds bounds = database.bounds();
  QS_ASSIGN_OR_RETURN(const Index aged, database.WalkMarks(bounds.horizon, [&](const Mark& mark) {
    return mark.after < limit && mark.OlderThan(retention.history, now);
  }));
  // The limit may lie among the entries of one commit.
  bounds.horizon = std::max(bounds.horizon, std::min(aged, limit));

  // The head comes first: a reader that starts after it needs only later entries.
  const Head head = database.head();
  const Index held = core_.log_holds().Lowest().value_or(head.index);
  QS_ASSIGN_OR_RETURN(bounds.log_trimmed,
                      database.WalkMarks(bounds.log_trimmed, [&](const Mark& mark) {
                        if (mark.index > head.index) return false;
                        const uint64_t bytes = head.logged_bytes - mark.logged_before;
                        const uint64_t excess = bytes - std::min(bytes, retention.log_bytes);
                        if (mark.index > held) return excess > retention.log_hold_bytes;
                        return excess > 0 || mark.OlderThan(retention.log_age, now);
                      }));
  return bounds;
}

absl::Status Housekeeper::Expire() {
  for (const std::string& name : core_.children().TakeLost()) {
    core_.Log(LogLevel::kWarning,
              fmt::format("lost the follower {}: it is down, is cut off or has another parent",
                          Quote(name)));
  }
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.database());
  QS_RETURN_IF_ERROR(SaveFreshness());
  QS_ASSIGN_OR_RETURN(const Bounds bounds, DueBounds(*database));
  return database->RaiseBounds(bounds);
}

absl::Status Housekeeper::SaveFreshness() {
  if (core_.sole_root()) return absl::OkStatus();
  return core_.BetweenCommits([this](Database& database) -> absl::Status {
    const absl::Duration fresh_at = core_.fresh_at();
    if (fresh_at == -absl::InfiniteDuration() || fresh_at == saved_fresh_at_) {
      return absl::OkStatus();
    }
    const Freshness freshness{core_.clock().Wall() - core_.AgeSince(fresh_at), fresh_at};
    Engine::WriteSet writes(database.engine());
    writes.Put(Column::kMeta, Freshness::kKey, freshness.Encode());
    QS_RETURN_IF_ERROR(database.WriteUnsynced(writes));
    saved_fresh_at_ = fresh_at;
    return absl::OkStatus();
  });
}

absl::Status Housekeeper::Reclaim(Effort effort) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.database());
  Engine& engine = database->engine();
  // SelfRepair reports both, and a compaction that meets damaged data would stop all writes.
  if (effort == Effort::kPaced &&
      (!engine.CheckWritable().ok() || engine.health().data_damaged())) {
    return absl::OkStatus();
  }
  const Head head = database->head();
  Reclaimed& last = reclaimed_;
  if (last.database != database->serial()) last = {database->serial()};
  const uint64_t activity = head.index + database->unflushed_value_bytes();
  if (std::exchange(last.activity, activity) != activity) last.quiet_at = Deadline::After(kQuiet);
  const std::optional<RetentionOptions> tight = Tightened(retention_, *database);
  QS_RETURN_IF_ERROR(LimitHistory(*database, tight.value_or(retention_).history_bytes));
  if (effort == Effort::kPaced && !last.rested.passed() && !tight) return absl::OkStatus();

  const Bounds bounds = database->bounds();
  const bool everything = effort == Effort::kEverything;
  const bool quiet = last.quiet_at.passed();
  const bool history =
      !database->proxy() && WorthCompacting(last.bounds.horizon, bounds.horizon, head.index);
  const bool log = WorthCompacting(last.bounds.log_trimmed, bounds.log_trimmed, head.index);
  // Keys that came through the log take far more room than compacted ones.
  const bool keys = database->proxy() && quiet &&
                    head.logged_bytes - last.logged_bytes >
                        std::max(kNegligibleBytes, engine.TableBytes(Column::kData) / 2);
  if (everything || (quiet && database->unflushed_bytes() > kNegligibleBytes)) {
    QS_RETURN_IF_ERROR(database->Flush());
  }
  if (everything || history) {
    QS_RETURN_IF_ERROR(engine.Compact(Column::kHistory));
    last.bounds.horizon = bounds.horizon;
  }
  if (everything || log) {
    QS_RETURN_IF_ERROR(engine.Compact(Column::kLog, LogKey(bounds.log_trimmed)));
    last.bounds.log_trimmed = bounds.log_trimmed;
  }
  if (everything || keys) {
    QS_RETURN_IF_ERROR(engine.Compact(Column::kData));
    last.logged_bytes = head.logged_bytes;
  }
  QS_RETURN_IF_ERROR(TidyTables(*database));
  if (!everything && !history && !log) return absl::OkStatus();
  last.rested = Deadline::After(kQuiet);
  return engine.Compact(Column::kMeta);
}

absl::Status Housekeeper::LimitHistory(Database& database, uint64_t most_bytes) {
  Engine& engine = database.engine();
  const uint64_t bytes = engine.TableBytes(Column::kHistory);
  if (bytes <= most_bytes || bytes == reclaimed_.history_bytes) return absl::OkStatus();
  // Cutting a quarter more spreads the cost of the compaction over many writes.
  QS_ASSIGN_OR_RETURN(const Index horizon, HorizonLeaving(most_bytes / 4 * 3, database, core_));
  if (horizon > database.bounds().horizon && reclaimed_.warn_at.passed()) {
    reclaimed_.warn_at = Deadline::After(absl::Minutes(10));
    core_.Log(LogLevel::kWarning,
              fmt::format("history expires early, up to index {}, because {}", horizon,
                          most_bytes < retention_.history_bytes ? "the disk is nearly full"
                                                                : "it is over its byte limit"));
  }
  QS_RETURN_IF_ERROR(database.RaiseBounds({.horizon = horizon}));
  QS_RETURN_IF_ERROR(engine.Compact(Column::kHistory));
  reclaimed_.bounds.horizon = horizon;
  // An open snapshot may keep the tables as they are. Then only the next flush is worth a new try.
  reclaimed_.history_bytes = engine.TableBytes(Column::kHistory) == bytes ? bytes : 0;
  return absl::OkStatus();
}

absl::Status Housekeeper::TidyTables(Database& database) {
  Engine& engine = database.engine();
  uint64_t tables = 0;
  for (const Column column : ColumnsOf(database.proxy())) tables += engine.TablesVersion(column);
  const uint64_t oldest_snapshot = engine.OldestSnapshot();
  if (tables == reclaimed_.tables && oldest_snapshot == reclaimed_.oldest_snapshot) {
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(engine.CompactDeletedRanges(Column::kData));
  QS_RETURN_IF_ERROR(engine.CompactDeletedRanges(Column::kValues));
  QS_RETURN_IF_ERROR(engine.MergeSmallTables());
  reclaimed_.tables = tables;
  reclaimed_.oldest_snapshot = oldest_snapshot;
  return absl::OkStatus();
}

}  // namespace qs::internal
