#include "lib/db/read_path.h"

#include <utility>

#include "lib/db/pending_items.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/shared_threads.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

Result ToDecoded(StoredResult delivered) {
  QS_RETURN_IF_ERROR(delivered.status());
  if (!delivered->has_value()) return std::nullopt;
  return Entry{std::move((*delivered)->bytes), (*delivered)->index};
}

StoredResult ReadFromDatabase(Core& core, const Database& database, const View* view,
                              HotTable::Ticket ticket, std::string_view key, uint64_t hash,
                              const ReadOptions& options, Form form) {
  QS_ASSIGN_OR_RETURN(Lookup found, FindOnDisk(core, database, view, key, hash, options));
  if (found.absent()) return std::nullopt;
  if (found.reference() != nullptr) {
    PendingItems pending;
    pending.Add(std::string(key), std::move(found));
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items,
                        pending.Complete(core, database, FetchContext::Of(options),
                                         Deadline::After(options.timeout)));
    found = Lookup(*std::move(items.front().entry));
  }
  QS_RETURN_IF_ERROR(Deliver(core, key, hash, form, options.fill_cache, ticket, *found.value()));
  return found.TakeEntry();
}

// One GetAsync. It holds the database until its callback has run, which makes Close wait for that.
class AsyncRead : public std::enable_shared_from_this<AsyncRead> {
 public:
  AsyncRead(Core& core, HotTable::Ticket ticket, std::shared_ptr<Database> database,
            std::string_view key, uint64_t hash, const ReadOptions& options,
            std::function<void(Result)> done)
      : core_(core),
        ticket_(ticket),
        database_(std::move(database)),
        key_(key),
        hash_(hash),
        options_{.fill_cache = options.fill_cache},
        fetch_context_(FetchContext::Of(options)),
        deadline_(Deadline::After(options.timeout)),
        done_(std::move(done)) {}

  void Run() {
    const std::shared_ptr<Database> database = database_;
    if (core_.closed()) return Finish(ClosedError());
    absl::StatusOr<Lookup> found = FindOnDisk(core_, *database, nullptr, key_, hash_, options_);
    if (!found.ok()) return Finish(found.status());
    if (found->reference() == nullptr) return Finish(found->TakeEntry());

    id_ = *found->reference();
    const auto self = shared_from_this();
    const TimerId timer =
        core_.runtime().RunAt(deadline_, [self] { self->Arrive({FetchTimeoutError(self->key_)}); });
    core_.value_source()->Fetch(*database, {{key_, id_}}, fetch_context_,
                                [self, timer](size_t /*position*/, const FetchResult& result) {
                                  self->core_.runtime().CancelTimer(timer);
                                  self->Arrive(result);
                                });
  }

 private:
  // The first of the fetch and the timer wins.
  void Arrive(const FetchResult& result) {
    if (arrived_.exchange(true)) return;
    core_.runtime().RunSoon(Pool::kCallbacks, [self = shared_from_this(), result] {
      self->Finish(ReceiveFetched(self->core_, self->id_, result));
    });
  }

  void Finish(StoredResult result) {
    if (result.ok() && result->has_value()) {
      const absl::Status status =
          Deliver(core_, key_, hash_, Form::kDecoded, options_.fill_cache, ticket_, **result);
      if (!status.ok()) result = status;
    }
    Result decoded = CountIfFails(core_, [&] { return ToDecoded(std::move(result)); });
    RunHostCallback([&] { std::exchange(done_, nullptr)(std::move(decoded)); });
    database_.reset();
  }

  Core& core_;
  const HotTable::Ticket ticket_;
  std::shared_ptr<Database> database_;
  const std::string key_;
  const uint64_t hash_;
  const ReadOptions options_;
  const FetchContext fetch_context_;
  const Deadline deadline_;
  std::function<void(Result)> done_;
  ValueId id_;
  std::atomic<bool> arrived_ = false;
};

}  // namespace

absl::Status CheckMaxAge(const Core& core, const ReadOptions& options, absl::Duration age) {
  if (age <= options.max_age) return absl::OkStatus();
  QS_RETURN_IF_ERROR(core.db().Readable().status());
  return absl::UnavailableError(fmt::format(
      "{}: its age is {}, above the max_age of {}{}", kStaleView, absl::FormatDuration(age),
      absl::FormatDuration(options.max_age), core.topology().ErrorSuffix()));
}

bool DecodeFromTable(Core& core, std::string_view key, uint64_t hash, bool fill, std::string& value,
                     ValueId& id) {
  const HotTable::Ticket ticket = core.cache().ticket();
  const HotReader& values = core.cache().values();
  std::string frame;
  if (values.Find(key, hash, Form::kStored, frame, id) != HotReader::Held::kYes) {
    // Another thread may have decoded it just now.
    return values.Find(key, hash, Form::kDecoded, value, id) == HotReader::Held::kYes;
  }
  StoredEntry entry = ToStoredEntry(std::move(frame), id);
  // The read from disk that follows a failure meets it again, and reports it.
  if (!Deliver(core, key, hash, Form::kDecoded, fill, ticket, entry).ok()) return false;
  value = std::move(entry.bytes);
  return true;
}

void AwaitRoomForCopy(Core& core, std::string_view key, uint64_t hash, Form form) {
  size_t bytes = 0;
  const auto measure = [&](const hot::ItemHeader&, const char*, size_t size) { bytes = size; };
  if (core.cache().values().Lookup::Find(key, hash, form, measure) == hot::Held::kYes) {
    ReadMeter::Current()->NeedBlock(bytes);
  }
}

Recalled Recall(Core& core, const ReadPoint& point, std::string_view key, uint64_t hash, Form form,
                bool fill, std::string& bytes, ValueId& id) {
  const bool absent = core.cache().filter().Excludes(hash, point.index);
  if (!absent && !FindInTableAt(core, point, key, hash, form, fill, bytes, id)) {
    return Recalled::kUnknown;
  }
  QS_TEST_POINT("a read at an index has looked in memory");
  if (!core.cache().StillIs(point.era)) return Recalled::kUnknown;
  core.counters().Increment(absent ? Counter::kAbsentByFilter : Counter::kHotHits);
  return absent ? Recalled::kAbsent : Recalled::kFound;
}

absl::StatusOr<Lookup> FindOnDisk(Core& core, const Database& database, const View* view,
                                  std::string_view key, uint64_t hash, const ReadOptions& options) {
  absl::StatusOr<Lookup> found = database.Find(key, view);
  if (!found.ok()) return found;
  if (found->absent()) {
    core.counters().Increment(Counter::kAbsentByDisk);
    return found;
  }
  NoteFound(core, key, hash, options);
  if (found->value() != nullptr) core.counters().Increment(Counter::kDiskHits);
  return found;
}

absl::Status Deliver(Core& core, std::string_view key, uint64_t hash, Form form, bool fill,
                     HotTable::Ticket ticket, StoredEntry& entry) {
  HotValue value = HotValue::Stored(ValueId::Of(entry), entry.bytes);
  std::optional<std::string> decoded;
  if (form == Form::kDecoded && entry.encoding != Encoding::kRaw) {
    core.counters().Increment(Counter::kDecodes);
    QS_ASSIGN_OR_RETURN(decoded, Decompress(entry.bytes, entry.length));
    if (core.cache().table().CanHold(key.size() + entry.length)) value = {value.id, *decoded, {}};
  }
  QS_TEST_POINT("a read is about to fill the hot table");
  if (fill) core.cache().Offer(key, hash, value, ticket, Demand::kRead);
  if (decoded) entry.bytes = *std::move(decoded);
  return absl::OkStatus();
}

StoredResult ReadCold(Core& core, SharedView* view, std::string_view key, uint64_t hash,
                      const ReadOptions& options, Form form) {
  if (view != nullptr) {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<View> pinned, view->pinned().Use());
    return ReadFromDatabase(core, *pinned->database, pinned.get(), view->ticket(), key, hash,
                            options, form);
  }
  const HotTable::Ticket ticket = core.cache().ticket();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Readable());
  QS_TEST_POINT("a read is about to go to disk");
  return ReadFromDatabase(core, *database, nullptr, ticket, key, hash, options, form);
}

Result ReadColdDecoded(Core& core, SharedView* view, std::string_view key, uint64_t hash,
                       const ReadOptions& options) {
  return CountIfFails(
      core, [&] { return ToDecoded(ReadCold(core, view, key, hash, options, Form::kDecoded)); });
}

void ReadColdAsync(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
                   std::function<void(Result)> done) {
  const HotTable::Ticket ticket = core.cache().ticket();
  absl::StatusOr<std::shared_ptr<Database>> database = core.db().Readable();
  if (!database.ok()) return done(CountReadError(core, database.status()));
  if (absl::Status status = CheckCallbackThreads(); !status.ok()) {
    return done(CountReadError(core, std::move(status)));
  }
  core.runtime().RunSoon(Pool::kCallbacks, [read = std::make_shared<AsyncRead>(
                                                core, ticket, *std::move(database), key, hash,
                                                options, std::move(done))] { read->Run(); });
}

StoredResult Read(Core& core, std::string_view key, const ReadOptions& options, Form form) {
  QS_RETURN_IF_ERROR(CheckAge(core, options));
  const uint64_t hash = Hash(key);
  if (IsFilteredOut(core, hash)) return std::nullopt;
  std::string bytes;
  if (ValueId id; FindHot(core, key, hash, options, form, bytes, id)) {
    return ToStoredEntry(std::move(bytes), id);
  }
  return ReadCold(core, nullptr, key, hash, options, form);
}

}  // namespace qs::internal
