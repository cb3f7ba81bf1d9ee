#include "lib/node/filter_keeper.h"

#include <utility>

#include "lib/base/coding.h"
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
  // Without the file, the next start only takes longer to reach full speed.
  core_.BetweenCommits([this](Database& database) { return Save(database); }).IgnoreError();
}

absl::Status FilterKeeper::Keep(Effort effort) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.database());
  if (!std::exchange(looked_for_saved_, true)) {
    if (const std::optional<Saved> saved = Load(*database)) Rebuild(database, saved).IgnoreError();
  }
  const Head head = database->head();
  const bool being_written = std::exchange(index_seen_, head.index) != head.index;
  if (effort != Effort::kEverything && !core_.filter().NeedsRebuild(head.keys)) {
    return absl::OkStatus();
  }
  // An import outgrows each filter at once, so rebuilds get a fifth of its time at most.
  if (effort == Effort::kPaced && being_written && !rested_.passed()) return absl::OkStatus();
  const Deadline start = Deadline::Now();
  absl::Status status = Rebuild(database, std::nullopt);
  rested_ = Deadline::After(4 * start.elapsed());
  return status;
}

absl::Status FilterKeeper::Rebuild(const std::shared_ptr<Database>& database,
                                   const std::optional<Saved>& saved) {
  KeyFilter& filter = core_.filter();
  std::optional<View> view;
  KeyFilter::Draft draft;
  QS_RETURN_IF_ERROR(core_.BetweenCommits([&](Database& current) -> absl::Status {
    if (&current != database.get()) return absl::OkStatus();  // A resync brought its own filter.
    QS_ASSIGN_OR_RETURN(view, View::Of(database));
    QS_ASSIGN_OR_RETURN(draft, saved ? saved->filter : filter.Allocate(view->head.keys));
    filter.BeginRebuild(draft, std::max(view->head.keys, saved ? saved->keys : 0));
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
  Engine::Iterator it =
      view.database->engine().NewIterator(Column::kData, view.snapshot, /*bulk=*/true);
  uint64_t keys = 0;
  for (it.Seek(""); it.valid(); it.Next(), ++keys) {
    if (core_.closed()) return ClosedError();
    filter.Add(Hash(it.key()));
  }
  QS_RETURN_IF_ERROR(it.status());
  // A filter that lacked a key would call it absent.
  if (keys == view.head.keys) return absl::OkStatus();
  return absl::DataLossError(fmt::format("found {} of {} keys", keys, view.head.keys));
}

absl::Status FilterKeeper::Save(const Database& database) const {
  const KeyFilter::Contents contents = core_.filter().contents();
  if (contents.filter == nullptr || IsSmall(database)) return absl::OkStatus();
  const Index index = database.index();
  std::string bytes;
  bytes.reserve(contents.filter->bits() / 8 + 64);
  PutVarint(bytes, index);
  PutFixed(bytes, database.lineage()->EpochAt(index));
  PutVarint(bytes, contents.keys);
  PutVarint(bytes, contents.filter->bits());
  for (const AtomicWords::Word& word : contents.filter->words()) PutFixed(bytes, word.load());
  return database.directory().SaveHint(database.HintPath("filter"), bytes);
}

std::optional<FilterKeeper::Saved> FilterKeeper::Load(const Database& database) const {
  const std::optional<std::string> bytes =
      database.directory().LoadHint(database.HintPath("filter"));
  if (!bytes) return std::nullopt;
  ByteReader reader(*bytes);
  Saved saved;
  saved.index = reader.Varint();
  const auto epoch = reader.Fixed<uint64_t>();
  saved.keys = reader.Varint();
  const uint64_t bits = reader.Varint();
  if (saved.index > database.index() || epoch != database.lineage()->EpochAt(saved.index) ||
      bits / 8 > bytes->size()) {
    return std::nullopt;
  }
  saved.filter = core_.filter().AllocateBits(bits).value_or(nullptr);
  if (saved.filter == nullptr || saved.filter->bits() != bits) return std::nullopt;
  for (AtomicWords::Word& word : saved.filter->words()) {
    word.store(reader.Fixed<uint64_t>(), std::memory_order_relaxed);
  }
  return reader.finished() ? std::optional(saved) : std::nullopt;
}

}  // namespace qs::internal
