#include "lib/db/pending_items.h"

#include <optional>
#include <utility>

#include "lib/util/blocking_call.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"

namespace qs::internal {

struct PendingItems::Fetches {
  Mutex mu;
  CondVar settled;
  std::vector<std::optional<FetchResult>> results ABSL_GUARDED_BY(mu);
  size_t awaited ABSL_GUARDED_BY(mu) = 0;
  bool timed_out ABSL_GUARDED_BY(mu) = false;  // However often that happens, it is counted once.
};

void PendingItems::Add(std::string key, Lookup found) {
  const ValueId* const id = found.reference();
  if (id != nullptr) missing_.push_back({items_.size(), *id});
  items_.push_back({std::move(key), id != nullptr ? std::nullopt : found.TakeEntry()});
}

absl::StatusOr<std::vector<StoredItem>> PendingItems::Complete(Core& core, const Database& database,
                                                               const FetchContext& fetch_context,
                                                               Deadline deadline) {
  QS_RETURN_IF_ERROR(CheckStillWanted());
  if (fetches_ == nullptr) {
    std::erase_if(missing_, [&](const Missing& m) { return items_[m.position].entry.has_value(); });
    if (missing_.empty()) return std::exchange(items_, {});
    std::vector<ValueRef> wanted;
    wanted.reserve(missing_.size());
    for (const auto& [position, id] : missing_) wanted.push_back({items_[position].key, id});
    fetches_ = std::make_shared<Fetches>();
    {
      MutexLock lock(fetches_->mu);
      fetches_->results.resize(wanted.size());
      fetches_->awaited = wanted.size();
    }
    core.value_source()->Fetch(database, std::move(wanted), fetch_context,
                               [fetches = fetches_](size_t i, const FetchResult& result) {
                                 {
                                   MutexLock lock(fetches->mu);
                                   fetches->results[i] = result;
                                   if (--fetches->awaited > 0) return;
                                 }
                                 fetches->settled.NotifyOne();
                               });
  }

  const std::shared_ptr<Fetches> fetches = fetches_;
  MutexLock lock(fetches->mu);
  if (fetches->awaited > 0 && !deadline.passed()) {
    const ScopedBlockingCall blocking;
    while (fetches->awaited > 0 && fetches->settled.Wait(fetches->mu, deadline)) {
    }
  }
  if (fetches->awaited > 0) {
    if (!std::exchange(fetches->timed_out, true)) core.counters().Increment(Counter::kMisses);
    return FetchTimeoutError(items_[missing_.front().position].key);
  }
  fetches_ = nullptr;
  for (size_t i = 0; i < missing_.size(); ++i) {
    const auto& [position, id] = missing_[i];
    // The value is charged only once it has arrived. A read that held its share of the memory while
    // it waited for a replica would hold up reads that need none.
    if (fetches->results[i]->status.ok()) ReadMeter::ChargeAnswer(id.length);
    QS_RETURN_IF_ERROR(CheckStillWanted());
    QS_ASSIGN_OR_RETURN(items_[position].entry, ReceiveFetched(core, id, *fetches->results[i]));
    fetches->results[i].reset();
  }
  missing_.clear();
  return std::exchange(items_, {});
}

absl::StatusOr<StoredEntry> ReceiveFetched(Core& core, const ValueId& id,
                                           const FetchResult& result) {
  core.counters().Increment(result.held ? Counter::kDiskHits : Counter::kMisses);
  QS_RETURN_IF_ERROR(result.status);
  return StoredEntry{*result.bytes, id.index, id.encoding, id.length, id.checksum, !result.held};
}

absl::Status CheckStillWanted() {
  return ReadMeter::CallerLeft()
             ? absl::CancelledError("the caller left while it waited for memory")
             : absl::OkStatus();
}

absl::Status FetchTimeoutError(std::string_view key) {
  return absl::DeadlineExceededError(
      fmt::format("timed out while fetching the value of {} from a replica", Quote(key)));
}

}  // namespace qs::internal
