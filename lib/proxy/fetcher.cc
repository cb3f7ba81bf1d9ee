#include "lib/proxy/fetcher.h"

#include <algorithm>
#include <utility>

#include "lib/util/check.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

constexpr size_t kBatchKeys = 256;
constexpr uint64_t kBatchBytes = uint64_t{4} << 20;

}  // namespace

Fetcher::Fetcher(Runtime& runtime, ReplicaPool& pool, FetchOptions options, CouldFit could_fit,
                 Store store)
    : runtime_(runtime),
      pool_(pool),
      options_(options),
      could_fit_(std::move(could_fit)),
      store_(std::move(store)) {}

Fetcher::FlightKey Fetcher::KeyOf(const Flight& flight) {
  const auto& [wanted, epoch] = flight.item;
  return {wanted.key, wanted.id.index, wanted.id.checksum, epoch, flight.direct};
}

uint64_t Fetcher::BytesOf(const Flight& flight) {
  return flight.item.ref.key.size() + flight.item.ref.id.length;
}

void Fetcher::Deliver(const Deliveries& deliveries) {
  for (const auto& [waiter, result] : deliveries) (*waiter.arrived)(waiter.position, result);
}

void Fetcher::Complete(Flight& flight, const FetchResult& result, bool keep,
                       Deliveries& deliveries) {
  for (Waiter& waiter : std::exchange(flight.waiters, {})) {
    deliveries.emplace_back(std::move(waiter), result);
  }
  flight.bytes = result.bytes;
  if (!keep) flights_.erase(KeyOf(flight));
}

void Fetcher::Fetch(const Database& database, std::vector<FetchItem> items,
                    const FetchContext& context, ValueSource::FetchCallback arrived) {
  const auto callback = std::make_shared<ValueSource::FetchCallback>(std::move(arrived));
  const bool direct = context.purpose == FetchContext::For::kAnotherProxy || !pool_.has_relays();
  Deliveries deliveries;
  Flights started;
  {
    MutexLock lock(mu_);
    for (size_t i = 0; i < items.size(); ++i) {
      const Waiter waiter{callback, i};
      if (stopped_) {
        deliveries.emplace_back(waiter, FetchResult{ClosedError()});
        continue;
      }
      const auto candidate = std::make_shared<Flight>(Flight{std::move(items[i]), direct});
      const auto [it, is_new] = flights_.try_emplace(KeyOf(*candidate), candidate);
      Flight& flight = *it->second;
      if (flight.bytes != nullptr) {
        deliveries.emplace_back(waiter, FetchResult{absl::OkStatus(), flight.bytes, /*held=*/true});
        continue;
      }
      flight.store |= context.store;
      flight.prefetched &= context.purpose == FetchContext::For::kPrefetch;
      flight.waiters.push_back(waiter);
      if (is_new) started.push_back(candidate);
    }
  }
  QS_TEST_POINT("a miss has joined or started a flight");
  // An earlier flight may have stored the value, and ended, since the caller looked for it.
  std::erase_if(started, [&](const std::shared_ptr<Flight>& flight) {
    // This read must not wait for memory, since the readers that hold it may be waiting for this
    // very flight.
    std::optional<std::string> held = ReadMeter::Unmetered(
        [&] { return HeldValue(database, flight->item).value_or(std::nullopt); });
    if (!held) return false;
    QS_TEST_POINT("an earlier flight has stored a missed value");
    MutexLock lock(mu_);
    Complete(*flight,
             {absl::OkStatus(), std::make_shared<std::string>(*std::move(held)), /*held=*/true},
             /*keep=*/false, deliveries);
    return true;
  });
  Deliver(deliveries);
  if (!started.empty()) Enqueue(database.lineage()->database, started, context);
}

void Fetcher::Enqueue(uint64_t database_id, const Flights& flights, const FetchContext& context) {
  std::multimap<uint64_t, std::shared_ptr<Flight>> by_relay;
  for (const std::shared_ptr<Flight>& flight : flights) {
    by_relay.emplace(flight->direct ? 0 : pool_.RelayFor(flight->item.ref.key), flight);
  }
  const uint64_t most_bytes = std::min(kBatchBytes, options_.max_bytes_in_flight);
  {
    MutexLock lock(mu_);
    if (stopped_) return;
    Batch* batch = nullptr;
    for (const auto& [relay, flight] : by_relay) {
      if (batch == nullptr || batch->relay != relay || batch->flights.size() == kBatchKeys ||
          batch->bytes + BytesOf(*flight) > most_bytes) {
        batch = &queue_.emplace_back(
            Batch{database_id, relay, context, {}, 0, Deadline::After(options_.max_wait)});
      }
      batch->flights.push_back(flight);
      batch->bytes += BytesOf(*flight);
    }
  }
  StartBatches();
}

void Fetcher::StartBatches() {
  Deliveries deliveries;
  std::vector<Batch> admitted;
  {
    MutexLock lock(mu_);
    for (; !queue_.empty(); queue_.pop_front()) {
      Batch& batch = queue_.front();
      // A value above the cap goes alone.
      if (bytes_in_flight_ == 0 || bytes_in_flight_ + batch.bytes <= options_.max_bytes_in_flight) {
        bytes_in_flight_ += batch.bytes;
        admitted.push_back(std::move(batch));
      } else if (batch.give_up_at.passed()) {
        const FetchResult refusal{absl::ResourceExhaustedError(fmt::format(
            "too many misses: waited {} for room among the {} bytes that may be in flight",
            absl::FormatDuration(options_.max_wait), options_.max_bytes_in_flight))};
        for (const auto& flight : batch.flights) Complete(*flight, refusal, false, deliveries);
        failures_ += batch.flights.size();
      } else {
        runtime_.CancelTimer(queue_timer_);
        queue_timer_ = runtime_.RunAt(batch.give_up_at, guard_.Wrap([this] { StartBatches(); }));
        break;
      }
    }
  }
  Deliver(deliveries);
  for (Batch& batch : admitted) {
    std::vector<FetchItem> items;
    items.reserve(batch.flights.size());
    for (const std::shared_ptr<Flight>& flight : batch.flights) items.push_back(flight->item);
    pool_.Fetch(FetchCall(batch.database_id, std::move(items), std::move(batch.context)),
                batch.relay, options_.timeout,
                [this, flights = std::move(batch.flights)](std::vector<FetchResult> results) {
                  OnFetched(flights, std::move(results));
                });
  }
}

void Fetcher::OnFetched(const Flights& flights, std::vector<FetchResult> results) {
  QS_DCHECK(results.size() == flights.size());
  Deliveries deliveries;
  bool start_storing = false;
  {
    MutexLock lock(mu_);
    for (size_t i = 0; i < flights.size(); ++i) {
      const bool arrived = results[i].status.ok();
      ++(arrived ? fetched_keys_ : failures_);
      if (arrived) fetched_bytes_ += results[i].bytes->size();
      const bool keep = arrived && flights[i]->store &&
                        could_fit_(flights[i]->item.ref.key.size() + results[i].bytes->size());
      Complete(*flights[i], results[i], keep, deliveries);
      if (keep) {
        start_storing |= unstored_.empty();
        unstored_.push_back(flights[i]);
      } else {
        bytes_in_flight_ -= BytesOf(*flights[i]);
      }
    }
  }
  Deliver(deliveries);
  if (start_storing) runtime_.RunSoon(Pool::kBackground, guard_.Wrap([this] { StoreArrived(); }));
  StartBatches();
}

void Fetcher::StoreArrived() {
  MutexLock storing(store_mu_);
  Flights flights;
  {
    MutexLock lock(mu_);
    flights.swap(unstored_);
  }
  if (flights.empty()) return;
  std::vector<Fetched> fetched;
  fetched.reserve(flights.size());
  for (const auto& flight : flights)
    fetched.push_back({flight->item, *flight->bytes, flight->prefetched});
  QS_TEST_POINT("fetched values are about to be stored");
  store_(fetched);
  {
    MutexLock lock(mu_);
    for (const std::shared_ptr<Flight>& flight : flights) {
      flights_.erase(KeyOf(*flight));
      QS_DCHECK(bytes_in_flight_ >= BytesOf(*flight));
      bytes_in_flight_ -= BytesOf(*flight);
    }
  }
  StartBatches();
}

void Fetcher::Report(NodeStats& stats) const {
  MutexLock lock(mu_);
  stats.fetched_keys = fetched_keys_;
  stats.fetched_bytes = fetched_bytes_;
  stats.fetch_failures = failures_;
  stats.fetch_bytes_in_flight = bytes_in_flight_;
  for (const Batch& batch : queue_) stats.fetches_waiting += batch.flights.size();
}

void Fetcher::Stop() {
  guard_.Close();
  Deliveries deliveries;
  {
    MutexLock lock(mu_);
    stopped_ = true;
    queue_.clear();
    runtime_.CancelTimer(queue_timer_);
    for (const auto& [key, flight] : flights_) {
      if (flight->bytes == nullptr) Complete(*flight, {ClosedError()}, /*keep=*/true, deliveries);
    }
  }
  Deliver(deliveries);
  StoreArrived();
}

}  // namespace qs::internal
