#include "lib/db/table_keeper.h"

#include <memory>
#include <string>

#include "lib/db/table_loader.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kSavePeriod = absl::Minutes(10);

}  // namespace

TableKeeper::TableKeeper(Core& core)
    : core_(core),
      loading_(core, "loading the hot table",
               [this](MaintenanceMode /*mode*/) { return LoadIfDue(); }),
      tidying_(core, "tidying the hot table", [this](MaintenanceMode mode) { return Tidy(mode); }) {
}

void TableKeeper::Start() {
  tidying_.Request();
  if (!loads()) return;
  on_change_.emplace(core_.notifier(), CommitNotifier::kChange, [this] {
    if (core_.ready() && !loaded()) loading_.Request();
  });
  loading_.Request();
}

absl::Status TableKeeper::Work(MaintenanceMode mode) {
  QS_RETURN_IF_ERROR(tidying_.Run(mode));
  // A value that cannot be loaded is read from disk, so that is no failure of the caller's.
  if (loads()) loading_.Run(mode).IgnoreError();
  return absl::OkStatus();
}

void TableKeeper::Report(NodeStats& stats) {
  stats.memory_loading = loads() && !core_.closed() && (!loaded() || PinnedAreDue()) ? 1 : 0;
}

void TableKeeper::Stop() {
  on_change_.reset();
  loading_.Stop();
  tidying_.Stop();
  // Without the file, the next start only takes longer to reach full speed.
  if (loaded()) Save().IgnoreError();
}

bool TableKeeper::RoomHasAppeared() {
  const HotTable& table = core_.cache().table();
  if (table.overfull()) incomplete_ = true;
  return incomplete_ && !table.overfull() && table.used_bytes() < table.limit_bytes() / 4 * 3 &&
         reload_at_.passed();
}

absl::Status TableKeeper::LoadIfDue() {
  if (!core_.ready()) return absl::OkStatus();
  if (!loaded()) core_.db().AwaitCommit();  // It may be a resync.
  const uint64_t era = core_.cache().era();
  const bool everything = loaded_era_ != era || RoomHasAppeared();
  if (!everything && !PinnedAreDue()) {
    return save_at_.passed() ? Save() : absl::OkStatus();
  }
  const Deadline start = Deadline::Now();
  const bool holds_pinned = holds_pinned_ && holds_pinned_();
  // Damage is for SelfRepair to report, and to mend with a resync.
  if (absl::Status status = Load(!everything); !absl::IsDataLoss(status)) {
    QS_RETURN_IF_ERROR(status);
  }
  if (everything) incomplete_ = core_.cache().table().overfull();
  reload_at_ = Deadline::After(10 * start.elapsed());
  save_at_ = Deadline::After(kSavePeriod);
  loaded_pinned_ = holds_pinned;
  loaded_era_ = era;
  return absl::OkStatus();
}

absl::Status TableKeeper::Load(bool only_pinned) {
  TableLoader loader(core_);
  if (core_.value_source() != nullptr) {
    for (const std::string& prefix : core_.value_source()->pinned_prefixes()) {
      QS_RETURN_IF_ERROR(loader.LoadPrefix(prefix, Demand::kExpected));
    }
  }
  if (only_pinned) return absl::OkStatus();
  QS_RETURN_IF_ERROR(loader.LoadHotKeys());
  return loader.LoadPrefix("", Demand::kNone);
}

absl::Status TableKeeper::Tidy(MaintenanceMode mode) {
  constexpr absl::Duration kPace = absl::Milliseconds(25);  // A twentieth of a core.
  core_.cache().DropSharedView();
  if (!core_.cache().table().enabled()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  const Engine& engine = database->engine();
  core_.memory().set_disk_bytes(engine.TableBytes(Column::kData) + database->value_bytes());
  // The longer time still has an end, because commits may make waste as fast as it is cleared.
  core_.cache().Tidy(Deadline::After(mode == MaintenanceMode::kPaced ? kPace : absl::Seconds(10)));
  return absl::OkStatus();
}

absl::Status TableKeeper::Save() {
  save_at_ = Deadline::After(kSavePeriod);
  if (incomplete_ || core_.cache().table().overfull()) return SaveHotKeys(core_);
  RemoveHotKeys(core_);
  return absl::OkStatus();
}

}  // namespace qs::internal
