#include "lib/memory/hot_table.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "lib/memory/shared_memory.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Enough that a shard holds the largest values, and wastes little on the huge pages at its ends.
constexpr size_t kSmallestShardBytes = size_t{128} << 20;
constexpr size_t kLargestShardBytes = size_t{3} << 29;  // A slot's offset must reach all of it.
constexpr size_t kSmallestTableBytes = 4096;

}  // namespace

absl::StatusOr<std::unique_ptr<HotTable>> HotTable::Create(size_t capacity, Budget budget,
                                                           bool shared) {
  if (capacity < kSmallestTableBytes) capacity = 0;
  capacity = std::min(capacity, hot::kMostShards * kLargestShardBytes);
  const size_t shards =
      std::bit_floor(std::clamp<size_t>(capacity / kSmallestShardBytes, 1, hot::kMostShards));
  const hot::Geometry geometry = hot::Shard::Plan(shards, capacity / shards);
  const size_t bytes = geometry.first_shard + shards * geometry.shard_bytes;
  std::shared_ptr<SharedMemory> shared_memory;
  if (shared) {
    QS_ASSIGN_OR_RETURN(shared_memory, SharedMemory::Create(bytes));
  }
  const size_t words = bytes / sizeof(uint64_t);
  QS_ASSIGN_OR_RETURN(AtomicWords memory,
                      shared ? shared_memory->Allocate(words) : AtomicWords::Allocate(words));
  if (shared) {
    SharedHeader& header = shared_memory->header();
    header.table_offset = reinterpret_cast<char*>(memory.data()) - reinterpret_cast<char*>(&header);
    header.geometry = geometry;
  } else {
    UseHugePages(memory.data(), bytes, false);  // Each part asks for them once it is large.
  }
  return std::unique_ptr<HotTable>(new HotTable(std::move(shared_memory), std::move(memory),
                                                geometry, capacity, std::move(budget)));
}

HotTable::HotTable(std::shared_ptr<SharedMemory> shared_memory, AtomicWords memory,
                   const hot::Geometry& geometry, size_t capacity, Budget budget)
    : reader_(reinterpret_cast<char*>(memory.data()), geometry),
      shared_memory_(std::move(shared_memory)),
      memory_(std::move(memory)),
      capacity_(capacity),
      budget_(std::move(budget)),
      limit_(capacity) {
  SharedHeader* const header = shared_memory_ != nullptr ? &shared_memory_->header() : nullptr;
  for (size_t i = 0; i < geometry.shards; ++i) {
    shards_.push_back(std::make_unique<hot::Shard>(
        reinterpret_cast<char*>(memory_.data()), geometry, i, capacity / geometry.shards, header));
  }
  ConsultBudget();
}

Offered HotTable::Offer(std::string_view key, uint64_t hash, const HotValue& value, Ticket ticket,
                        Demand demand) {
  hot::Shard& shard = ShardOf(hash);
  const size_t before = shard.touched_bytes();
  const Offered offered = shard.Offer(key, hash, value, static_cast<uint64_t>(ticket), demand);
  if (shard.touched_bytes() != before) ConsultBudget();
  return offered;
}

HotTable::Heats HotTable::Invalidate(std::span<const uint64_t> hashes) {
  constexpr size_t kLookAhead = 8;
  if (!enabled()) return {};
  Heats heats(hashes.size());
  const uint64_t commit = commits_ended_.load(std::memory_order_relaxed) + 1;
  for (size_t i = 0; i < hashes.size(); ++i) {
    if (i + kLookAhead < hashes.size()) reader_.PrefetchBucket(hashes[i + kLookAhead]);
    heats[i] = ShardOf(hashes[i]).Invalidate(hashes[i], commit);
  }
  return heats;
}

void HotTable::InvalidateAll() {
  const uint64_t commit = commits_ended_.load(std::memory_order_relaxed) + 1;
  for (const auto& shard : shards_) shard->Clear(commit);
  ConsultBudget();
}

void HotTable::Abandon() {
  const uint64_t commit = commits_ended_.load(std::memory_order_relaxed) + 1;
  for (const auto& shard : shards_) shard->Abandon(commit);
}

void HotTable::Update(std::string_view key, uint64_t hash, const HotValue& value,
                      std::optional<uint8_t> heat) {
  hot::Shard& shard = ShardOf(hash);
  const size_t before = shard.touched_bytes();
  shard.Update(key, hash, value, heat);
  if (shard.touched_bytes() != before) ConsultBudget();
}

void HotTable::Tidy(Deadline deadline) {
  ConsultBudget();
  for (bool more = true; more;) {
    more = false;
    for (const auto& shard : shards_) more |= shard->Tidy();
    if (deadline.passed() && used_bytes() <= limit_bytes()) break;
  }
  ConsultBudget();
}

bool HotTable::NextHotKeys(KeyCursor& cursor,
                           absl::FunctionRef<void(std::string_view)> visit) const {
  if (cursor.heat == 0) return false;
  cursor.bucket = shards_[cursor.shard]->VisitKeys(cursor.heat, cursor.bucket, visit);
  if (cursor.bucket == 0 && ++cursor.shard == shards_.size()) {
    cursor.shard = 0;
    --cursor.heat;
  }
  return true;
}

bool HotTable::overfull() const {
  return std::ranges::any_of(shards_, [](const auto& shard) { return shard->overfull(); });
}

size_t HotTable::size() const {
  size_t size = 0;
  for (const auto& shard : shards_) size += shard->size();
  return size;
}

size_t HotTable::used_bytes() const {
  size_t bytes = 0;
  for (const auto& shard : shards_) bytes += shard->touched_bytes();
  return bytes;
}

void HotTable::ConsultBudget() {
  if (!budget_) return;
  MutexLock lock(budget_mu_);
  const size_t limit = std::min(capacity_, budget_(used_bytes()));
  if (limit_.exchange(limit, std::memory_order_relaxed) == limit) return;
  for (const auto& shard : shards_) shard->set_limit(limit / shards_.size());
}

}  // namespace qs::internal
