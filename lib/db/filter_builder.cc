#include "lib/db/filter_builder.h"

#include <utility>
#include <vector>

#include "lib/storage/log_entry.h"
#include "lib/storage/verify.h"
#include "lib/util/hash.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

// Reading every key takes only milliseconds.
bool IsSmall(const Database& database) {
  return database.head().keys < 50'000 &&
         database.engine().TableBytes(Column::kData) < (uint64_t{16} << 20);
}

// Reading every key takes about a second or more.
bool IsLarge(const Database& database) {
  return database.head().keys >= 2'000'000 ||
         database.engine().TableBytes(Column::kData) >= (uint64_t{512} << 20);
}

absl::Status AddLoggedKeys(const View& view, Index after, BloomFilter& filter, const Core& core) {
  QS_TEST_POINT("a saved filter is loaded");
  return view.database->ReadLog(
      after + 1, view.head.index, [&](std::string_view encoded) -> absl::StatusOr<bool> {
        if (core.closed()) return ClosedError();
        QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
        std::vector<uint64_t> hashes;
        hashes.reserve(entry.mutations.size());
        for (const Mutation& mutation : entry.mutations) hashes.push_back(Hash(mutation.key));
        filter.AddAll(hashes);
        return true;
      });
}

}  // namespace

FilterBuilder::FilterBuilder(Core& core)
    : core_(core),
      hold_(core.log_holds().NewHold()),
      task_(core, "building the key filter", [this](MaintenanceMode e) { return Keep(e); }) {}

void FilterBuilder::Start() {
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Current();
  if (database.ok() && IsSmall(**database)) task_.Run(MaintenanceMode::kDue).IgnoreError();
  if (database.ok() && IsLarge(**database)) hold_->Renew(0);  // Until the saved filter is loaded.
  task_.Request();
}

void FilterBuilder::Stop() {
  task_.Stop();
  MutexLock lock(mu_);
  // Without the file, the next start only takes longer to reach full speed.
  Save().IgnoreError();
}

absl::Status FilterBuilder::Keep(MaintenanceMode mode) {
  MutexLock lock(mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  if (database->engine().health().data_damaged()) return absl::OkStatus();
  if (!std::exchange(looked_for_saved_, true)) {
    const std::optional<SavedFilter> saved = SavedFilter::Load(*database, core_.cache());
    const Head head = database->head();
    if (saved && Rebuild(database, saved).ok() && saved->index == head.index) {
      checkpoint_ = {database->serial(), head};
    }
  }
  QS_RETURN_IF_ERROR(RebuildIfDue(database, mode));
  return IsLarge(*database) ? PrepareForCrash(*database) : absl::OkStatus();
}

absl::Status FilterBuilder::RebuildIfDue(const std::shared_ptr<Database>& database,
                                         MaintenanceMode mode) {
  const Head head = database->head();
  const bool being_written = std::exchange(index_seen_, head.index) != head.index;
  if (mode != MaintenanceMode::kEverything &&
      !core_.cache().filter().NeedsRebuild(head.keys, being_written)) {
    return absl::OkStatus();
  }
  // A bulk import overfills each new filter at once, so rebuilding may take a fifth of the time at
  // most.
  if (mode == MaintenanceMode::kPaced && being_written && !rested_.passed())
    return absl::OkStatus();
  const Deadline start = Deadline::Now();
  absl::Status status = Rebuild(database, std::nullopt);
  rested_ = Deadline::After(4 * start.elapsed());
  if (!being_written || mode == MaintenanceMode::kEverything) checkpoint_ = {};
  checkpoint_.stale = true;
  return status;
}

absl::Status FilterBuilder::Rebuild(const std::shared_ptr<Database>& database,
                                    const std::optional<SavedFilter>& saved) {
  ReadCache& cache = core_.cache();
  std::optional<View> view;
  KeyFilter::Draft draft;
  QS_RETURN_IF_ERROR(core_.db().BetweenCommits([&](Database& current) -> absl::Status {
    if (&current != database.get()) return absl::OkStatus();  // A resync brought its own filter.
    QS_ASSIGN_OR_RETURN(view, View::Of(database));
    QS_ASSIGN_OR_RETURN(draft, saved ? saved->contents.filter : cache.NewFilter(view->head.keys));
    cache.BeginFilterRebuild(draft, std::max(view->head.keys, saved ? saved->contents.keys : 0),
                             view->head.index);
    return absl::OkStatus();
  }));
  if (!view) return absl::OkStatus();
  QS_TEST_POINT("a filter rebuild has begun");

  const absl::Status status =
      saved ? AddLoggedKeys(*view, saved->index, *draft, core_) : AddAllKeys(*view, *draft);
  return core_.db().BetweenCommits([&](Database& /*current*/) {
    if (cache.EndFilterRebuild(draft, status.ok())) ++rebuilds_;
    return status;
  });
}

absl::Status FilterBuilder::AddAllKeys(const View& view, BloomFilter& filter) const {
  constexpr size_t kRunKeys = 256;
  Engine::Iterator it =
      view.database->engine().NewIterator(Column::kData, view.snapshot, /*bulk=*/true);
  uint64_t keys = 0;
  std::vector<uint64_t> hashes;
  for (it.Seek(""); it.valid(); keys += hashes.size()) {
    if (core_.closed()) return ClosedError();
    hold_->Prolong();
    hashes.clear();
    for (; it.valid() && hashes.size() < kRunKeys; it.Next()) hashes.push_back(Hash(it.key()));
    filter.AddAll(hashes);
  }
  QS_RETURN_IF_ERROR(it.status());
  // A filter that lacked a key would call it absent.
  absl::Status status = CheckKeyCount(view, keys);
  if (!status.ok()) core_.db().ReportDamage();
  return status;
}

// Close saves the filter. After a crash, the node loads the last save and adds the keys logged
// since.
absl::Status FilterBuilder::PrepareForCrash(const Database& database) {
  const KeyFilter::Draft filter = core_.cache().filter().contents().filter;
  if (filter == nullptr) return absl::OkStatus();
  hold_->Renew(checkpoint_.database == database.serial() ? checkpoint_.head.index : 0);
  if (!SaveIsDue(database, *filter)) return absl::OkStatus();
  absl::Status status = Save();
  hold_->Renew(checkpoint_.head.index);
  return status;
}

bool FilterBuilder::SaveIsDue(const Database& database, const BloomFilter& filter) const {
  constexpr uint64_t kMostReplayedBytes = uint64_t{256} << 20;
  if (checkpoint_.database != database.serial()) return true;
  const uint64_t logged_bytes = database.head().logged_bytes - checkpoint_.head.logged_bytes;
  const bool holding =
      logged_bytes > 0 && database.watermarks().log_trimmed >= checkpoint_.head.index;
  // Saves are spaced out, or a short log retention would cause one after another.
  return (logged_bytes > kMostReplayedBytes || holding || checkpoint_.stale) &&
         (checkpoint_.rested.passed() || logged_bytes / 4 > filter.bits() / 8);
}

absl::Status FilterBuilder::Save() {
  constexpr absl::Duration kRest = absl::Minutes(5);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  KeyFilter::Contents contents;
  Head head;
  QS_RETURN_IF_ERROR(core_.db().BetweenCommits([&](Database& current) {
    if (&current == database.get()) contents = core_.cache().filter().contents();
    head = current.head();
    return absl::OkStatus();
  }));
  if (contents.filter == nullptr || IsSmall(*database)) return absl::OkStatus();
  const bool unchanged =
      checkpoint_.database == database->serial() && checkpoint_.head.index == head.index;
  if (unchanged && !checkpoint_.stale) return absl::OkStatus();
  absl::Status status = SavedFilter{contents, head.index}.Save(*database);
  checkpoint_ = {database->serial(), head, Deadline::After(kRest), !status.ok()};
  return status;
}

}  // namespace qs::internal
