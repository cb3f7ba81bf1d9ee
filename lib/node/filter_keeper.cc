#include "lib/node/filter_keeper.h"

#include <utility>
#include <vector>

#include "lib/base/hash.h"
#include "lib/storage/log_entry.h"

namespace qs::internal {
namespace {

// Below both, reading every key takes only milliseconds.
constexpr uint64_t kFewKeys = 50'000;
constexpr uint64_t kFewBytes = uint64_t{16} << 20;

bool IsSmall(const Database& database) {
  return database.head().keys < kFewKeys && database.engine().TableBytes(Column::kData) < kFewBytes;
}

absl::Status AddLoggedKeys(const View& view, Index after, BloomFilter& filter, const Core& core) {
  return view.database->ReadLog(
      after + 1, view.head.index, [&](std::string_view encoded) -> absl::StatusOr<bool> {
        if (core.closed()) return ClosedError();
        QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
        for (const Mutation& mutation : entry.mutations) filter.Add(Hash(mutation.key));
        return true;
      });
}

}  // namespace

FilterKeeper::FilterKeeper(Core& core)
    : core_(core), chore_(core, "building the key filter", [this](Effort e) { return Keep(e); }) {}

void FilterKeeper::Start() {
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.database();
  if (database.ok() && IsSmall(**database)) chore_.Run(Effort::kDue).IgnoreError();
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
  if (!std::exchange(looked_for_saved_, true)) {
    const std::optional<SavedFilter> saved = SavedFilter::Load(*database, core_.filter());
    if (saved && Rebuild(database, saved).ok() && saved->index == database->index()) {
      checkpoint_ = {database->serial(), database->head()};
    }
  }
  QS_RETURN_IF_ERROR(RebuildIfDue(database, effort));
  return SaveIsDue(*database) ? Save() : absl::OkStatus();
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
  if (!being_written) checkpoint_ = {};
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
    hashes.clear();
    for (; it.valid() && hashes.size() < kRunKeys; it.Next()) hashes.push_back(Hash(it.key()));
    filter.AddAll(hashes);
  }
  QS_RETURN_IF_ERROR(it.status());
  // A filter that lacked a key would call it absent.
  if (keys == view.head.keys) return absl::OkStatus();
  return absl::DataLossError(fmt::format("found {} of {} keys", keys, view.head.keys));
}

// A close saves the filter. These further saves are for a crash.
bool FilterKeeper::SaveIsDue(const Database& database) const {
  // Below both, reading every key takes about a second.
  constexpr uint64_t kManyKeys = 2'000'000;
  constexpr uint64_t kManyBytes = uint64_t{512} << 20;
  constexpr uint64_t kMostReplayedBytes = uint64_t{256} << 20;
  const KeyFilter::Draft filter = core_.filter().contents().filter;
  const Head head = database.head();
  if (filter == nullptr ||
      (head.keys < kManyKeys && database.engine().TableBytes(Column::kData) < kManyBytes)) {
    return false;
  }
  if (checkpoint_.database != database.serial()) return true;
  const uint64_t logged_bytes = head.logged_bytes - checkpoint_.head.logged_bytes;
  const bool outdated =
      logged_bytes > kMostReplayedBytes || checkpoint_.head.index < database.bounds().log_trimmed;
  // A short log must not have the filter written all day.
  return outdated && (checkpoint_.rested.passed() || logged_bytes / 4 > filter->bits() / 8);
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
  checkpoint_ = {database->serial(), head, Deadline::After(kRest)};
  return SavedFilter{contents, head.index}.Save(*database);
}

}  // namespace qs::internal
