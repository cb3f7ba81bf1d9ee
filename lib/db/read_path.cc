#include "lib/db/read_path.h"

#include <utility>

#include "lib/util/hash.h"
#include "lib/util/read_meter.h"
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
StoredResult FindOnDisk(Core& core, const Database& database, const View* view,
                        std::string_view key, uint64_t hash, const ReadOptions& options) {
  StoredResult found = database.Find(key, view);
  if (!found.ok()) return found;
  if (!found->has_value()) {
    core.counters().Increment(Counter::kAbsentByDisk);
    return found;
  }
  NoteFound(core, key, hash, options);
  if (!(*found)->fetched) core.counters().Increment(Counter::kDiskHits);
  return found;
}

absl::Status Receive(Core& core, const FetchResult& fetched_value, StoredEntry& entry) {
  core.counters().Increment(fetched_value.held ? Counter::kDiskHits : Counter::kMisses);
  QS_RETURN_IF_ERROR(fetched_value.status);
  entry.bytes = *fetched_value.bytes;
  entry.fetched = !fetched_value.held;
  return absl::OkStatus();
}

absl::Status CheckStillWanted() {
  return ReadMeter::CallerLeft()
             ? absl::CancelledError("the caller left while it waited for memory")
             : absl::OkStatus();
}

absl::Status FetchTimeout(std::string_view key) {
  return absl::DeadlineExceededError(
      fmt::format("timed out while fetching the value of {} from a replica", Quote(key)));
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
    StoredResult found = FindOnDisk(core_, *database, nullptr, key_, hash_, options_);
    if (!found.ok() || !found->has_value() || !(*found)->fetched) return Finish(std::move(found));

    entry_ = **std::move(found);
    const ValueId id = ValueId::Of(entry_);
    const auto self = shared_from_this();
    const TimerId timer =
        core_.runtime().RunAt(deadline_, [self] { self->Arrive({FetchTimeout(self->key_)}); });
    core_.value_source()->Fetch(
        *database, {{key_, id}}, fetch_context_,
        [self, timer](size_t /*position*/, const FetchResult& fetched_value) {
          self->core_.runtime().CancelTimer(timer);
          self->Arrive(fetched_value);
        });
  }

 private:
  // The first of the fetch and the timer wins.
  void Arrive(const FetchResult& fetched_value) {
    if (arrived_.exchange(true)) return;
    core_.runtime().RunSoon(Pool::kCallbacks, [self = shared_from_this(), fetched_value] {
      const absl::Status status = Receive(self->core_, fetched_value, self->entry_);
      self->Finish(status.ok() ? StoredResult(std::move(self->entry_)) : StoredResult(status));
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
  StoredEntry entry_;
  std::atomic<bool> arrived_ = false;
};

}  // namespace

struct PendingItems::FetchResults {
  Mutex mu;
  CondVar settled;
  std::vector<std::optional<FetchResult>> values ABSL_GUARDED_BY(mu);
  size_t awaited ABSL_GUARDED_BY(mu) = 0;
};

absl::StatusOr<std::vector<StoredItem>> PendingItems::Complete(Core& core, const Database& database,
                                                               const FetchContext& fetch_context,
                                                               Deadline deadline) {
  QS_RETURN_IF_ERROR(CheckStillWanted());
  if (arrivals_ == nullptr) {
    std::vector<ValueRef> wanted;
    missing_.clear();
    for (size_t i = 0; i < items_.size(); ++i) {
      if (!items_[i].entry || !items_[i].entry->fetched) continue;
      missing_.push_back(i);
      wanted.push_back({items_[i].key, ValueId::Of(*items_[i].entry)});
    }
    if (wanted.empty()) return std::exchange(items_, {});
    arrivals_ = std::make_shared<FetchResults>();
    {
      MutexLock lock(arrivals_->mu);
      arrivals_->values.resize(wanted.size());
      arrivals_->awaited = wanted.size();
    }
    core.value_source()->Fetch(database, std::move(wanted), fetch_context,
                               [arrivals = arrivals_](size_t i, const FetchResult& fetched_value) {
                                 {
                                   MutexLock lock(arrivals->mu);
                                   arrivals->values[i] = fetched_value;
                                   if (--arrivals->awaited > 0) return;
                                 }
                                 arrivals->settled.NotifyOne();
                               });
  }

  const std::shared_ptr<FetchResults> arrivals = arrivals_;
  MutexLock lock(arrivals->mu);
  while (arrivals->awaited > 0 && arrivals->settled.Wait(arrivals->mu, deadline)) {
  }
  if (arrivals->awaited > 0) {
    core.counters().Increment(Counter::kMisses);
    return FetchTimeout(items_[missing_.front()].key);
  }
  arrivals_ = nullptr;
  for (size_t i = 0; i < missing_.size(); ++i) {
    StoredEntry& entry = *items_[missing_[i]].entry;
    // No sooner, or reads that wait for an upstream would hold up those that need none.
    if (arrivals->values[i]->status.ok()) ReadMeter::ChargeAnswer(entry.length);
    QS_RETURN_IF_ERROR(CheckStillWanted());
    QS_RETURN_IF_ERROR(Receive(core, *arrivals->values[i], entry));
    arrivals->values[i].reset();
  }
  return std::exchange(items_, {});
}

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
  StoredResult found = FindOnDisk(core, *database, nullptr, key, hash, options);
  if (!found.ok() || !found->has_value()) return found;
  if ((*found)->fetched) {
    PendingItems pending({{std::string(key), *std::move(found)}});
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items,
                        pending.Complete(core, *database, FetchContext::Of(options),
                                         Deadline::After(options.timeout)));
    found = std::move(items.front().entry);
  }
  if (options.fill_cache) core.cache().Insert(key, hash, **found, ticket);
  return found;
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
  std::vector<StoredItem> items;
  items.reserve(keys.size());
  for (const std::string& key : keys) {
    QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> entry,
                        FindOnDisk(core, *view.database, &view, key, Hash(key), options));
    QS_RETURN_IF_ERROR(size.Add(entry));
    QS_RETURN_IF_ERROR(CheckStillWanted());
    items.push_back({key, std::move(entry)});
  }
  QS_ASSIGN_OR_RETURN(items, PendingItems(std::move(items))
                                 .Complete(core, *view.database, FetchContext::Of(options),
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

}  // namespace qs::internal
