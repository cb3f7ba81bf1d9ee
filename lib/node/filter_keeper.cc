#include "lib/node/filter_keeper.h"

#include <utility>
#include <vector>

#include "lib/base/hash.h"
#include "lib/storage/log_entry.h"
#include "lib/storage/verify.h"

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

FilterKeeper::FilterKeeper(Core& core)
    : core_(core),
      hold_(core.log_holds().NewHold()),
      chore_(core, "building the key filter", [this](Effort e) { return Keep(e); }) {}

void FilterKeeper::Start() {
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.database();
  if (database.ok() && IsSmall(**database)) chore_.Run(Effort::kDue).IgnoreError();
  if (database.ok() && IsLarge(**database)) hold_->Renew(0);  // Until the saved filter is loaded.
  chore_.Request();
}

void FilterKeeper::Stop() {
  chore_.Stop();
  MutexLock lock(mu_);
  // Without the file, the next start only takes longer to reach full speed.
  Save().IgnoreError();
}

absl::Status FilterKeeper::Keep(Effort effort) {
  MutexLock lock(mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.database());
  if (database->engine().health().data_damaged()) return absl::OkStatus();
  if (!std::exchange(looked_for_saved_, true)) {
    const std::optional<SavedFilter> saved = SavedFilter::Load(*database, core_.filter());
    const Head head = database->head();
    if (saved && Rebuild(database, saved).ok() && saved->index == head.index) {
      checkpoint_ = {database->serial(), head};
    }
  }
  QS_RETURN_IF_ERROR(RebuildIfDue(database, effort));
  return IsLarge(*database) ? PrepareForCrash(*database) : absl::OkStatus();
}

absl::Status FilterKeeper::RebuildIfDue(const std::shared_ptr<Database>& database, Effort effort) {
  const Head head = database->head();
  const bool being_written = std::exchange(index_seen_, head.index) != head.index;
  if (effort != Effort::kEverything && !core_.filter().NeedsRebuild(head.keys, being_written)) {
    return absl::OkStatus();
  }
  // An import outgrows each filter at once, so rebuilds get a fifth of its time at most.
  if (effort == Effort::kPaced && being_written && !rested_.passed()) return absl::OkStatus();
  const Deadline start = Deadline::Now();
  absl::Status status = Rebuild(database, std::nullopt);
  rested_ = Deadline::After(4 * start.elapsed());
  if (!being_written || effort == Effort::kEverything) checkpoint_ = {};
  checkpoint_.stale = true;
  return status;
}

absl::Status FilterKeeper::Rebuild(const std::shared_ptr<Database>& database,
                                   const std::optional<SavedFilter>& saved) {
  KeyFilter& filter = core_.filter();
  std::optional<View> view;
  KeyFilter::Draft draft;
  QS_RETURN_IF_ERROR(core_.BetweenCommits([&](Database& current) -> absl::Status {
    if (&current != database.get()) return absl::OkStatus();  // A resync brought its own filter.
    QS_ASSIGN_OR_RETURN(view, View::Of(database));
    QS_ASSIGN_OR_RETURN(draft, saved ? saved->contents.filter : filter.Allocate(view->head.keys));
    filter.BeginRebuild(draft, std::max(view->head.keys, saved ? saved->contents.keys : 0));
    return absl::OkStatus();
  }));
  if (!view) return absl::OkStatus();

  const absl::Status status =
      saved ? AddLoggedKeys(*view, saved->index, *draft, core_) : AddAllKeys(*view, *draft);
  return core_.BetweenCommits([&](Database& /*current*/) {
    if (filter.EndRebuild(draft, status.ok())) ++rebuilds_;
    return status;
  });
}

absl::Status FilterKeeper::AddAllKeys(const View& view, BloomFilter& filter) const {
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
  if (!status.ok()) core_.ReportDamage();
  return status;
}

// A close saves the filter. After a crash, it takes an earlier save and the log since.
absl::Status FilterKeeper::PrepareForCrash(const Database& database) {
  const KeyFilter::Draft filter = core_.filter().contents().filter;
  if (filter == nullptr) return absl::OkStatus();
  hold_->Renew(checkpoint_.database == database.serial() ? checkpoint_.head.index : 0);
  if (!SaveIsDue(database, *filter)) return absl::OkStatus();
  absl::Status status = Save();
  hold_->Renew(checkpoint_.head.index);
  return status;
}

bool FilterKeeper::SaveIsDue(const Database& database, const BloomFilter& filter) const {
  constexpr uint64_t kMostReplayedBytes = uint64_t{256} << 20;
  if (checkpoint_.database != database.serial()) return true;
  const uint64_t logged_bytes = database.head().logged_bytes - checkpoint_.head.logged_bytes;
  const bool holding = logged_bytes > 0 && database.bounds().log_trimmed >= checkpoint_.head.index;
  // A short log must not have the filter written all day.
  return (logged_bytes > kMostReplayedBytes || holding || checkpoint_.stale) &&
         (checkpoint_.rested.passed() || logged_bytes / 4 > filter.bits() / 8);
}

absl::Status FilterKeeper::Save() {
  constexpr absl::Duration kRest = absl::Minutes(5);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.database());
  KeyFilter::Contents contents;
  Head head;
  QS_RETURN_IF_ERROR(core_.BetweenCommits([&](Database& current) {
    if (&current == database.get()) contents = core_.filter().contents();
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
