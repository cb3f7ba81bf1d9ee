#include "lib/proxy/value_cache.h"

#include <future>
#include <utility>

#include "lib/util/hash.h"

namespace qs::internal {
namespace {

// Runs `start` and waits until every copy of the token that it is given has been destroyed.
void AwaitToken(absl::FunctionRef<void(const std::shared_ptr<void>&)> start) {
  auto released = std::make_shared<std::promise<void>>();
  const std::future<void> future = released->get_future();
  start(std::shared_ptr<void>(released.get(), [released](void*) { released->set_value(); }));
  future.wait();
}

}  // namespace

ValueCache::ValueCache(Core& core, Evictor& evictor, std::unique_ptr<PeerSet> replicas,
                       std::unique_ptr<PeerSet> relays, FetchOptions options)
    : core_(core),
      evictor_(evictor),
      tracker_(evictor.tracker()),
      pool_(core, std::move(replicas), std::move(relays)),
      fetcher_(
          core.runtime(), pool_, options,
          [&evictor](uint64_t bytes) { return evictor.CouldFit(bytes); },
          [this](std::span<const Fetcher::Fetched> all) { Store(all); }),
      pinning_(core, "fetching pinned values",
               [this](MaintenanceMode /*mode*/) { return FetchPinned(); }) {
  evictor.set_replicas_index([this](bool refresh) {
    if (refresh) AwaitToken([this](const std::shared_ptr<void>& token) { pool_.Probe(token); });
    return pool_.newest_index();
  });
}

void ValueCache::Start() {
  pool_.Start();
  if (!evictor_.options().pinned_prefixes.empty()) pinning_.Request();
}

void ValueCache::Fetch(const Database& database, std::vector<ValueRef> refs,
                       const FetchContext& context, FetchCallback arrived) {
  if (!context.traceparent.empty() && !refs.empty()) {
    core_.Log(LogLevel::kDebug,
              fmt::format("traceparent={} missed {} at index {}", context.traceparent,
                          Quote(refs[0].key), refs[0].id.index));
  }
  fetcher_.Fetch(database, ItemsOf(database, std::move(refs)), context, std::move(arrived));
}

std::vector<FetchResult> ValueCache::FetchNow(const Database& database,
                                              std::vector<FetchItem> items,
                                              const FetchContext& context) {
  std::vector<FetchResult> results(items.size());
  AwaitToken([&](const std::shared_ptr<void>& token) {
    fetcher_.Fetch(database, std::move(items), context,
                   [&results, token](size_t i, const FetchResult& got) { results[i] = got; });
  });
  return results;
}

void ValueCache::Synchronize() {
  fetcher_.StoreArrived();
  AwaitToken([this](const std::shared_ptr<void>& token) { pool_.Probe(token); });
}

absl::Status ValueCache::Work(MaintenanceMode mode) {
  fetcher_.StoreArrived();
  // An outage or a full cache is no fault of the caller's; Stats reports it.
  pinning_.Run(mode).IgnoreError();
  return absl::OkStatus();
}

void ValueCache::Report(NodeStats& stats) {
  pool_.Report(stats);
  fetcher_.Report(stats);
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Current();
  const bool complete = database.ok() && pinned_complete_in_ == PinnedState(**database);
  stats.pinned_incomplete = complete || evictor_.options().pinned_prefixes.empty() ? 0 : 1;
}

void ValueCache::Stop() {
  pool_.Stop();
  fetcher_.Stop();
  pinning_.Stop();
}

bool ValueCache::Admit(std::string_view key, uint64_t bytes, uint64_t used_bytes) {
  // The window's values are stored right up to the hard limit, and so are those of keys that are
  // being read.
  const bool priority =
      evictor_.options().window > absl::ZeroDuration() || evictor_.WasRead(Hash(key));
  return evictor_.Admit(key, bytes, used_bytes, priority);
}

void ValueCache::Store(std::span<const Fetcher::Fetched> fetched) {
  const absl::Status status =
      core_.db().BetweenCommits([&](Database& database) { return StoreIn(database, fetched); });
  if (!status.ok()) ++failed_stores_;  // The readers have their values; later ones fetch again.
}

absl::Status ValueCache::StoreIn(Database& database, std::span<const Fetcher::Fetched> fetched) {
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  Engine::WriteSet writes(database.engine());
  for (const auto& [item, bytes, prefetched] : fetched) {
    const auto& [key, id] = item.ref;
    if (!prefetched) tracker_.NoteMiss();
    // Reads trust any stored value to be current, so one that a commit or a resync has replaced
    // during the fetch must not be stored.
    QS_ASSIGN_OR_RETURN(const Lookup current, database.Read(Column::kData, key));
    if (current.id() != id || lineage->EpochAt(id.index) != item.epoch) continue;
    if (evictor_.AdmitFetched(key, key.size() + bytes.size(), database, writes.value_bytes())) {
      writes.Put(Column::kValues, key, Record{id, bytes}.Encode());
    }
  }
  return writes.empty() ? absl::OkStatus() : database.WriteUnsynced(writes);
}

uint64_t ValueCache::PinnedState(const Database& database) const {
  return database.serial() + evictor_.pinned_losses() + failed_stores_;  // Each only rises.
}

absl::Status ValueCache::FetchPinned() {
  if (!core_.ready()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  // A commit counts a refused value before its key is visible. If the state were read then, the
  // scan below could miss that key and still take the loss as made good.
  uint64_t state = 0;
  QS_RETURN_IF_ERROR(core_.db().BetweenCommits([&](const Database& /*current*/) {
    state = PinnedState(*database);
    return absl::OkStatus();
  }));
  if (state == pinned_complete_in_) return absl::OkStatus();
  uint64_t without_room = 0;
  for (const std::string& prefix : evictor_.options().pinned_prefixes) {
    QS_ASSIGN_OR_RETURN(const uint64_t count, FetchPrefix(*database, prefix));
    without_room += count;
  }
  if (without_room > 0) {
    return absl::ResourceExhaustedError("not all of them fit under the cache's hard limit");
  }
  pinned_complete_in_ = state;
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> ValueCache::FetchPrefix(const Database& database,
                                                 const std::string& prefix) {
  constexpr uint64_t kPageBytes = uint64_t{1} << 20;
  std::vector<ValueRef> page;
  uint64_t page_bytes = 0;
  uint64_t without_room = 0;
  Engine::Iterator it =
      database.engine().NewIterator(Column::kData, nullptr, /*bulk=*/true, PrefixEnd(prefix));
  for (it.Seek(prefix); it.valid(); it.Next()) {
    if (core_.closed()) return ClosedError();
    QS_ASSIGN_OR_RETURN(const Lookup found, database.Find(it.key()));
    const ValueId* const id = found.reference();
    if (id == nullptr) continue;
    const uint64_t bytes = it.key().size() + id->length;
    if (!evictor_.HasRoomForPinned(bytes, database.value_bytes() + page_bytes)) {
      ++without_room;
      continue;
    }
    page.push_back({std::string(it.key()), *id});
    if ((page_bytes += bytes) >= kPageBytes) {
      QS_RETURN_IF_ERROR(FetchAndStore(database, std::exchange(page, {})));
      page_bytes = 0;
    }
  }
  QS_RETURN_IF_ERROR(it.status());
  QS_RETURN_IF_ERROR(FetchAndStore(database, std::move(page)));
  return without_room;
}

absl::Status ValueCache::FetchAndStore(const Database& database, std::vector<ValueRef> refs) {
  const std::vector<FetchResult> results =
      FetchNow(database, ItemsOf(database, std::move(refs)), {});
  fetcher_.StoreArrived();
  for (const FetchResult& result : results) QS_RETURN_IF_ERROR(result.status);
  return absl::OkStatus();
}

}  // namespace qs::internal
