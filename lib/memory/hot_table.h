// Often-read values in memory, under a byte budget.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "lib/memory/atomic_words.h"
#include "lib/util/mutex.h"
#include "qs/types.h"

namespace qs::internal {

// Each shard appends items to a ring, overwriting the oldest, and finds them through buckets of
// one cache line. A reader copies an item out and then checks that the ring has not come round to
// it, so a hit takes no lock and writes nothing. An item that is read near the end of its life is
// appended again, which approximates LRU.
//
// Thread-safe, except that only one commit may be open at a time. `hash` is Hash(key).
class HotTable {
 public:
  // Marks when a read began. Take it before looking at the disk.
  enum class Ticket : uint64_t {};

  static absl::StatusOr<std::unique_ptr<HotTable>> Create(size_t bytes);

  // On a miss, `entry` may have been overwritten.
  bool Find(std::string_view key, uint64_t hash, StoredEntry& entry);

  Ticket ticket() const { return Ticket{commits_ended_.load(std::memory_order_acquire)}; }

  // Does nothing if the key may have changed since `ticket`, or if the value is too large.
  void Insert(std::string_view key, uint64_t hash, const StoredEntry& entry, Ticket ticket);

  // Before a commit: removes keys, and bars every read begun before EndCommit from inserting them.
  void Invalidate(std::span<const uint64_t> hashes);
  void InvalidateAll();
  void EndCommit() { commits_ended_.fetch_add(1, std::memory_order_release); }

 private:
  using Word = AtomicWords::Word;
  static constexpr size_t kMaxShards = 16;

  struct alignas(128) Shard {
    Word* buckets = nullptr;
    Word* ring = nullptr;
    // Words ever appended. The item at position p is whole while head - p <= the ring's size.
    std::atomic<uint64_t> head = 0;
    Mutex mu;
    uint64_t cleared_by ABSL_GUARDED_BY(mu) = 0;  // The last commit that invalidated everything.
  };

  HotTable(AtomicWords memory, size_t shards);

  Shard& ShardOf(uint64_t hash) { return shards_[hash & shard_mask_]; }
  Word* BucketOf(const Shard& shard, uint64_t hash) const;
  bool Read(const Shard& shard, uint64_t position, std::string_view key, StoredEntry& entry) const;
  // Returns the slot value that points to the new item.
  uint64_t Append(Shard& shard, std::string_view key, uint64_t hash, const StoredEntry& entry) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.mu);

  AtomicWords memory_;
  const size_t shard_mask_;
  const size_t bucket_count_;  // In each shard; 0 if the table is off.
  const size_t ring_words_;
  std::array<Shard, kMaxShards> shards_;
  alignas(128) std::atomic<uint64_t> commits_ended_ = 0;
};

}  // namespace qs::internal
