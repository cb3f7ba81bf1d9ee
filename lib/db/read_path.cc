#include "lib/db/read_path.h"

#include <utility>

#include "lib/db/pending_items.h"
#include "lib/util/hash.h"
#include "lib/util/shared_threads.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {
namespace {

void NoteFound(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options) {
  if (core.value_source() != nullptr && options.fill_cache) core.value_source()->NoteRead(hash);
  const NodeOptions& node = core.options();
  if (node.on_access && static_cast<double>(hash >> 32) < node.access_sample * 0x1p32) {
    node.on_access(key);
  }
}

// Looks a key up on disk. A fetch, if one is needed, is counted when it ends.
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
    if (options_.fill_cache && result.ok() && result->has_value()) {
      core_.cache().Insert(key_, hash_, **result, ticket_);
    }
    Result decoded = DecoderFor(core_)(std::move(result));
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
      "the view is stale: its age is {}, above the max_age of {}{}", absl::FormatDuration(age),
      absl::FormatDuration(options.max_age), core.topology().ErrorSuffix()));
}

bool FindHot(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
             StoredEntry& entry) {
  if (core.value_source() != nullptr) core.value_source()->Prefetch(hash);
  if (!core.cache().Find(key, hash, entry)) return false;
  core.counters().Increment(Counter::kHotHits);
  NoteFound(core, key, hash, options);
  return true;
}

StoredResult ReadCold(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options) {
  const HotTable::Ticket ticket = core.cache().ticket();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Readable());
  QS_ASSIGN_OR_RETURN(Lookup found, FindOnDisk(core, *database, nullptr, key, hash, options));
  if (found.absent()) return std::nullopt;
  if (found.reference() != nullptr) {
    PendingItems pending;
    pending.Add(std::string(key), std::move(found));
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items,
                        pending.Complete(core, *database, FetchContext::Of(options),
                                         Deadline::After(options.timeout)));
    found = Lookup(*std::move(items.front().entry));
  }
  if (options.fill_cache) core.cache().Insert(key, hash, *found.value(), ticket);
  return found.TakeEntry();
}

void ReadColdAsync(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
                   std::function<void(Result)> done) {
  const HotTable::Ticket ticket = core.cache().ticket();
  absl::StatusOr<std::shared_ptr<Database>> database = core.db().Readable();
  if (!database.ok()) return done(database.status());
  if (absl::Status status = CheckCallbackThreads(); !status.ok()) return done(std::move(status));
  core.runtime().RunSoon(Pool::kCallbacks, [read = std::make_shared<AsyncRead>(
                                                core, ticket, *std::move(database), key, hash,
                                                options, std::move(done))] { read->Run(); });
}

std::optional<StoredResult> ReadFromMemory(Core& core, std::string_view key, uint64_t hash,
                                           const ReadOptions& options) {
  if (absl::Status status = CheckAge(core, options); !status.ok()) return status;
  if (IsFilteredOut(core, hash)) return StoredResult(std::nullopt);
  if (StoredEntry entry; FindHot(core, key, hash, options, entry)) return entry;
  if (!core.ready() || core.closed()) {
    if (absl::Status status = core.db().Readable().status(); !status.ok()) return status;
  }
  return std::nullopt;
}

StoredResult Read(Core& core, std::string_view key, const ReadOptions& options) {
  const uint64_t hash = Hash(key);
  std::optional<StoredResult> answer = ReadFromMemory(core, key, hash, options);
  return answer ? *std::move(answer) : ReadCold(core, key, hash, options);
}

absl::StatusOr<StoredItems> ReadManyAt(Core& core, const View& view,
                                       const std::vector<std::string>& keys,
                                       const ReadOptions& options, AnswerSize size) {
  PendingItems pending;
  pending.Reserve(keys.size());
  for (const std::string& key : keys) {
    QS_ASSIGN_OR_RETURN(Lookup found,
                        FindOnDisk(core, *view.database, &view, key, Hash(key), options));
    QS_RETURN_IF_ERROR(size.Add(found.id().value_or(ValueId()).length));
    QS_RETURN_IF_ERROR(CheckStillWanted());
    pending.Add(key, std::move(found));
  }
  QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items,
                      pending.Complete(core, *view.database, FetchContext::Of(options),
                                       Deadline::After(options.timeout)));
  return StoredItems{std::move(items), view.head.index};
}

absl::StatusOr<StoredItems> ReadMany(Core& core, const std::vector<std::string>& keys,
                                     const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckAge(core, options));
  const uint64_t sequence = core.cache().commit_sequence();
  const HotTable::Ticket ticket = core.cache().ticket();
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().Readable());

  StoredItems answer{std::vector<StoredItem>(keys.size()), core.index()};
  std::vector<size_t> cold;
  AnswerSize size;
  for (size_t i = 0; i < keys.size(); ++i) {
    answer.items[i].key = keys[i];
    const uint64_t hash = Hash(keys[i]);
    if (core.cache().Excludes(hash)) continue;
    if (core.cache().Find(keys[i], hash, answer.items[i].entry.emplace())) {
      QS_RETURN_IF_ERROR(size.Add(answer.items[i].entry));
    } else {
      cold.push_back(i);
    }
  }
  // Answers from memory belong to one index only if no commit overlapped them.
  const auto undisturbed = [&] {
    return sequence % 2 == 0 && core.cache().commit_sequence() == sequence;
  };
  std::optional<View> view;
  if (!cold.empty() || !undisturbed()) {
    QS_ASSIGN_OR_RETURN(view, View::Of(std::move(database)));
    if (!undisturbed()) {
      size = {};
      cold.resize(keys.size());
      for (size_t i = 0; i < keys.size(); ++i) cold[i] = i;
    }
  }

  std::vector<std::string> cold_keys;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (cold_keys.size() < cold.size() && cold[cold_keys.size()] == i) {
      cold_keys.push_back(keys[i]);
    } else if (answer.items[i].entry) {
      core.counters().Increment(Counter::kHotHits);
      NoteFound(core, keys[i], Hash(keys[i]), options);
    } else {
      core.counters().Increment(Counter::kAbsentByFilter);
    }
  }
  if (!view) return answer;

  QS_ASSIGN_OR_RETURN(StoredItems read, ReadManyAt(core, *view, cold_keys, options, size));
  answer.index = read.index;
  for (size_t i = 0; i < cold.size(); ++i) {
    const StoredItem& item = answer.items[cold[i]] = std::move(read.items[i]);
    if (options.fill_cache && item.entry) {
      core.cache().Insert(item.key, Hash(item.key), *item.entry, ticket);
    }
  }
  return answer;
}

absl::StatusOr<StoredFirst> ReadFirst(Core& core, const std::vector<std::string>& keys,
                                      const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckAge(core, options));
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().Readable());
  QS_ASSIGN_OR_RETURN(const View view, View::Of(std::move(database)));
  for (size_t i = 0; i < keys.size(); ++i) {
    QS_ASSIGN_OR_RETURN(StoredItems read, ReadManyAt(core, view, {keys[i]}, options));
    if (read.items[0].entry) return StoredFirst{i, *std::move(read.items[0].entry), read.index};
  }
  return StoredFirst{std::nullopt, {}, view.head.index};
}

}  // namespace qs::internal
