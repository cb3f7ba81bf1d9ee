// A proxy's values: it fetches those that readers miss and those that are pinned, and stores them.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"
#include "lib/proxy/evictor.h"
#include "lib/proxy/fetcher.h"
#include "lib/proxy/replica_pool.h"

namespace qs::internal {

class ValueCache final : public Component, public ValueSource {
 public:
  ValueCache(Core& core, Evictor& evictor, std::unique_ptr<PeerSet> replicas,
             std::unique_ptr<PeerSet> relays, FetchOptions options);

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override;
  void Report(NodeStats& stats) override;
  void Stop() override;

  void Fetch(const Database& database, std::vector<ValueRef> refs, const FetchContext& context,
             FetchCallback arrived) override;
  void Prefetch(uint64_t hash) const override { tracker_.Prefetch(hash); }
  void NoteRead(uint64_t hash) override { tracker_.NoteRead(hash); }
  const std::vector<std::string>& pinned_prefixes() const override {
    return evictor_.options().pinned_prefixes;
  }
  Index newest_fetchable_index() const override { return pool_.newest_index(); }
  bool Admit(std::string_view key, uint64_t bytes, uint64_t used_bytes) override;

  Fetcher& fetcher() { return fetcher_; }
  ReplicaPool& pool() { return pool_; }
  // Blocks until each value has arrived, was found to be held, or has failed.
  std::vector<FetchResult> FetchNow(const Database& database, std::vector<FetchItem> items,
                                    const FetchContext& context);
  // How much may be prefetched now without pushing out values that were read.
  uint64_t RoomForPrefetch(const Database& database) const {
    return evictor_.SpareBytes(database.value_bytes());
  }
  // Stores what has arrived, and waits until every replica has reported its index or failed to.
  void Synchronize();

 private:
  void Store(std::span<const Fetcher::Fetched> fetched);
  absl::Status StoreIn(Database& database, std::span<const Fetcher::Fetched> fetched);

  // Changes whenever a pinned value may have gone missing.
  uint64_t PinnedState(const Database& database) const;
  absl::Status FetchPinned();
  // Returns how many values there was no room for.
  absl::StatusOr<uint64_t> FetchPrefix(const Database& database, const std::string& prefix);
  absl::Status FetchAndStore(const Database& database, std::vector<ValueRef> refs);

  Core& core_;
  Evictor& evictor_;
  RecencyTracker& tracker_;
  ReplicaPool pool_;
  Fetcher fetcher_;
  std::atomic<uint64_t> failed_stores_ = 0;
  std::atomic<uint64_t> pinned_complete_in_ = 0;  // A PinnedState.

  MaintenanceTask pinning_;
};

}  // namespace qs::internal
