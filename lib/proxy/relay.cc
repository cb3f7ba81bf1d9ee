#include "lib/proxy/relay.h"

#include <algorithm>
#include <utility>

#include "lib/db/fetch_results.h"
#include "lib/util/hash.h"
#include "lib/util/read_meter.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr size_t kRememberedMisses = 1024;
constexpr absl::Duration kPrefetchPeriod = absl::Milliseconds(100);
// A round of prefetching takes no more, so that it cannot crowd out readers' misses.
constexpr uint64_t kPrefetchBytes = uint64_t{4} << 20;

// The fetcher finds held values too, but reads them without regard to the limit on memory. This
// respects the limit. On a miss it gives the memory back, so that no other read has to wait while
// this one waits for a replica.
bool AnswerIfAllHeld(const Database& database, const std::vector<FetchItem>& items,
                     v1::FetchReply& reply) {
  std::vector<std::string> values;
  for (const FetchItem& item : items) {
    std::optional<std::string> held = HeldValue(database, item).value_or(std::nullopt);
    if (!held) {
      values.clear();
      if (ReadMeter::Current() != nullptr) ReadMeter::Current()->Release();
      return false;
    }
    values.push_back(*std::move(held));
  }
  for (std::string& value : values) reply.add_values()->set_data(std::move(value));
  return true;
}

}  // namespace

absl::Status Relay::Serve(const Database& database, const v1::FetchRequest& request,
                          v1::FetchReply& reply, FetchResults* later) {
  if (request.has_missed_after()) AnswerRecentMisses(request.missed_after(), reply);
  QS_ASSIGN_OR_RETURN(std::vector<FetchItem> items, ItemsOf(request));
  if (!request.prefetch() && !request.no_cache()) NoteMissed(items);
  if (AnswerIfAllHeld(database, items, reply)) {
    if (!request.prefetch()) hits_ += items.size();
    return absl::OkStatus();
  }

  // A version that this proxy does not hold is fetched, whether it is older or newer than its own.
  // If that fails, the caller asks a replica itself.
  const FetchContext context{!request.no_cache(), FetchContext::For::kAnotherProxy,
                             std::string(ValidTraceparent(request.traceparent()))};
  const auto count = [this, prefetch = request.prefetch()](const FetchResult& result) {
    if (!prefetch) ++(result.held ? hits_ : misses_);
  };
  if (later != nullptr) {
    auto arrived = [count, keep = later->Expect(items.size())](size_t i, const FetchResult& got) {
      count(got);
      keep(i, got);
    };
    values_.fetcher().Fetch(database, std::move(items), context, std::move(arrived));
    return absl::OkStatus();
  }
  for (const FetchResult& result : values_.FetchNow(database, std::move(items), context)) {
    count(result);
    AddRelayedValue(result, reply);
  }
  return absl::OkStatus();
}

void Relay::NoteMissed(const std::vector<FetchItem>& items) {
  MutexLock lock(mu_);
  for (const FetchItem& item : items) {
    values_.NoteRead(Hash(item.ref.key));
    missed_.push_back(item.ref.key.substr(0, kMaxKeyBytes));
    if (missed_.size() > kRememberedMisses) missed_.pop_front();
    ++missed_count_;
  }
}

void Relay::AnswerRecentMisses(uint64_t after, v1::FetchReply& reply) {
  MutexLock lock(mu_);
  reply.set_missed_count(missed_count_);
  const uint64_t count = std::min(missed_count_ - std::min(after, missed_count_), missed_.size());
  for (size_t i = missed_.size() - count; i < missed_.size(); ++i) {
    reply.add_missed_keys(missed_[i]);
  }
}

void Relay::Report(NodeStats& stats) {
  stats.relay_hits = hits_;
  stats.relay_misses = misses_;
}

Prefetcher::Prefetcher(Core& core, ValueCache& values)
    : core_(core), values_(values), job_(core.runtime(), kPrefetchPeriod, [this] { Run(); }) {}

void Prefetcher::Run() {
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Readable();
  if (!database.ok()) return;
  std::vector<std::string> keys;
  {
    MutexLock lock(mu_);
    keys.swap(keys_);
  }
  values_.pool().AskRecentMisses([this](const std::vector<std::string>& missed) {
    MutexLock lock(mu_);
    keys_.insert(keys_.end(), missed.begin(), missed.end());
  });

  std::ranges::sort(keys);
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  std::vector<ValueRef> refs;
  uint64_t bytes = 0;
  for (std::string& key : keys) {
    const absl::StatusOr<Lookup> found = (*database)->Find(key);
    const ValueId* const id = found.ok() ? found->reference() : nullptr;
    if (id == nullptr) continue;
    const uint64_t with_it = bytes + key.size() + id->length;
    if (with_it > std::min(kPrefetchBytes, values_.RoomForPrefetch(**database))) continue;
    bytes = with_it;
    refs.push_back({std::move(key), *id});
  }
  for (const FetchResult& result :
       values_.FetchNow(**database, ItemsOf(**database, std::move(refs)),
                        {.purpose = FetchContext::For::kPrefetch})) {
    if (result.status.ok() && !result.held) ++prefetched_;
  }
}

}  // namespace qs::internal
