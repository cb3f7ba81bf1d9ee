// The miss path. Concurrent misses of one value share a fetch (singleflight). Fetches go in
// batches, under a cap on the bytes in flight, and what arrives is stored in the background.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "lib/db/value_source.h"
#include "lib/proxy/replica_pool.h"
#include "lib/util/tasks.h"
#include "qs/proxy.h"

namespace qs::internal {

// Thread-safe.
class Fetcher {
 public:
  struct Fetched {
    const FetchItem& item;
    std::string_view bytes;
    bool prefetched;  // No reader asked for it.
  };
  // Runs in the background, since storing waits for commits and readers must not.
  using Store = std::function<void(std::span<const Fetched>)>;

  // Whether a value of that size is worth handing to the store. Must not block.
  using CouldFit = std::function<bool(uint64_t bytes)>;

  Fetcher(Runtime& runtime, ReplicaPool& pool, FetchOptions options, CouldFit could_fit,
          Store store);

  // As ValueSource::Fetch.
  void Fetch(const Database& database, std::vector<FetchItem> items, const FetchContext& context,
             ValueSource::FetchCallback arrived);

  // Stores, on this thread, all that has arrived.
  void StoreArrived();
  void Report(NodeStats& stats) const;
  // Fails every waiting caller with Cancelled. Call it after stopping the pool.
  void Stop();

 private:
  struct Waiter {
    std::shared_ptr<ValueSource::FetchCallback> arrived;
    size_t position;
  };
  // One value, from the first miss until it is stored. Later readers find it here meanwhile.
  struct Flight {
    FetchItem item;
    // It goes straight to a replica. A fetch for another proxy must: if it joined one that went to
    // a relay, two relays could wait for each other.
    bool direct = false;
    bool store = false;
    bool prefetched = true;
    std::vector<Waiter> waiters = {};
    std::shared_ptr<const std::string> bytes = {};
  };
  using Flights = std::vector<std::shared_ptr<Flight>>;
  using FlightKey = std::tuple<std::string_view, Index, uint32_t, uint64_t, bool>;
  struct Batch {
    uint64_t database_id = 0;
    uint64_t relay = 0;
    FetchContext context = {};
    Flights flights = {};
    uint64_t bytes = 0;
    Deadline give_up_at = Deadline::Now();
  };
  // Callbacks to make once the lock is released.
  using Deliveries = std::vector<std::pair<Waiter, FetchResult>>;

  static FlightKey KeyOf(const Flight& flight);
  static uint64_t BytesOf(const Flight& flight);
  static void Deliver(const Deliveries& deliveries);

  void Enqueue(uint64_t database_id, const Flights& flights, const FetchContext& context);
  // Starts the batches that fit, and fails those that have waited too long.
  void StartBatches();
  void OnFetched(const Flights& flights, std::vector<FetchResult> results);
  // Answers the flight's waiters. With `keep`, later readers still find it until it is stored.
  void Complete(Flight& flight, const FetchResult& result, bool keep, Deliveries& deliveries)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Runtime& runtime_;
  ReplicaPool& pool_;
  const FetchOptions options_;
  const CouldFit could_fit_;
  const Store store_;
  CallbackGuard guard_;

  Mutex store_mu_;  // Taken before mu_.
  mutable Mutex mu_;
  std::map<FlightKey, std::shared_ptr<Flight>> flights_ ABSL_GUARDED_BY(mu_);
  std::deque<Batch> queue_ ABSL_GUARDED_BY(mu_);
  TimerId queue_timer_ ABSL_GUARDED_BY(mu_);
  Flights unstored_ ABSL_GUARDED_BY(mu_);
  uint64_t bytes_in_flight_ ABSL_GUARDED_BY(mu_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
  uint64_t fetched_keys_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t fetched_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t failures_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace qs::internal
