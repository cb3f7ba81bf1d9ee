// Values in memory, under a byte budget: all of a node's if they fit, else those read most.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/memory/atomic_words.h"
#include "lib/memory/hot_reader.h"
#include "lib/memory/hot_shard.h"
#include "lib/util/deadline.h"

namespace qs::internal {

class SharedMemory;

// A cache in which every item is the current version of its key. The table reserves addresses for
// its whole capacity, and takes memory only as it fills. An item takes its key and value, 20 to 23
// bytes beside them, and about 14 in the index.
//
// Thread-safe, except that only one commit may be open at a time. `hash` is Hash(key).
class HotTable {
 public:
  // Marks when a read began. Take it before looking at the disk.
  enum class Ticket : uint64_t {};
  // Is told how much memory the table is using, and returns how much it may use.
  using Budget = std::function<size_t(size_t used_bytes)>;
  // For each key of a commit: how often it had been read, or none if it was not held.
  using Heats = std::vector<std::optional<uint8_t>>;
  struct KeyCursor {
    uint8_t heat = hot::Bucket::kMostHeat;
    size_t shard = 0;
    size_t bucket = 0;
  };

  // A `shared` table lies in memory that other processes can map. It never gives memory back.
  static absl::StatusOr<std::unique_ptr<HotTable>> Create(size_t capacity, Budget budget = nullptr,
                                                          bool shared = false);

  const HotReader& reader() const { return reader_; }
  // Null unless the table is shared.
  const std::shared_ptr<SharedMemory>& shared_memory() const { return shared_memory_; }

  Ticket ticket() const { return Ticket{commits_ended_.load(std::memory_order_acquire)}; }
  // Refuses the value as outdated if the key may have changed since `ticket`.
  Offered Offer(std::string_view key, uint64_t hash, const HotValue& value, Ticket ticket,
                Demand demand);

  // Before a commit: removes keys, and bars every read begun before EndCommit from offering them.
  Heats Invalidate(std::span<const uint64_t> hashes);
  void InvalidateAll();
  // In place of InvalidateAll, for a commit that never ends: leaves the memory as it is for good.
  void Abandon();
  // Once the commit is durable, and at most once for each key: gives the table its new value.
  void Update(std::string_view key, uint64_t hash, const HotValue& value,
              std::optional<uint8_t> heat);
  void EndCommit() { commits_ended_.fetch_add(1, std::memory_order_release); }

  // Gives back the memory of replaced items, until `deadline`, and all that exceeds the budget.
  void Tidy(Deadline deadline);
  // Visits the next few of the keys that are being read, the most read first. False after the last.
  bool NextHotKeys(KeyCursor& cursor, absl::FunctionRef<void(std::string_view)> visit) const;

  bool enabled() const { return capacity_ != 0; }
  bool CanHold(size_t key_and_value_bytes) const {
    return shards_.front()->CanHold(key_and_value_bytes);
  }
  // Whether values that nobody has asked for are being turned away: any, or that of one key.
  bool overfull() const;
  bool overfull(uint64_t hash) const { return ShardOf(hash).overfull(); }
  // A power of two. The low bits of a hash choose its shard, and each shard has its own lock.
  size_t shards() const { return shards_.size(); }
  size_t size() const;
  size_t used_bytes() const;
  size_t limit_bytes() const { return limit_.load(std::memory_order_relaxed); }

 private:
  HotTable(std::shared_ptr<SharedMemory> shared_memory, AtomicWords memory,
           const hot::Geometry& geometry, size_t capacity, Budget budget);

  hot::Shard& ShardOf(uint64_t hash) const { return *shards_[hash & (shards_.size() - 1)]; }
  void ConsultBudget();

  const HotReader reader_;
  const std::shared_ptr<SharedMemory> shared_memory_;
  const AtomicWords memory_;
  const size_t capacity_;
  const Budget budget_;
  std::vector<std::unique_ptr<hot::Shard>> shards_;
  alignas(128) std::atomic<uint64_t> commits_ended_ = 0;
  std::atomic<size_t> limit_;
  Mutex budget_mu_;  // Keeps an older report from overtaking a newer one.
};

}  // namespace qs::internal
