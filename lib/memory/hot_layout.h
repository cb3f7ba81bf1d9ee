// The layout of the hot table's memory. Any change to it needs a new kSharedLayout.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "lib/memory/racy.h"
#include "lib/util/hash.h"

namespace qs::internal::hot {

inline constexpr size_t kMostShards = 256;

// The mapping starts with a state word for each shard, and the shards follow. A shard has a ring of
// items, and two places for its hash index, so that a larger one can be built beside the one in
// use. Nothing in the mapping is a pointer. All sizes are in bytes.
struct Geometry {
  size_t shards = 1;  // A power of two. The low bits of a key's hash choose the shard.
  size_t first_shard = 0;
  size_t shard_bytes = 0;
  size_t ring_bytes = 0;
  size_t index_bytes = 0;  // Of each place.
};

// Where a shard's index is, and a version. The version changes before any memory is reused that a
// reader may have been led to, so a lookup that sees one state before and after it read true bytes.
struct State {
  static constexpr int kBucketBits = 26;

  uint64_t buckets() const { return word & ((uint64_t{1} << kBucketBits) - 1); }
  uint64_t place() const { return word >> kBucketBits & 1; }
  State Next(uint64_t place, uint64_t buckets) const {
    return {((word >> (kBucketBits + 1)) + 1) << (kBucketBits + 1) | place << kBucketBits |
            buckets};
  }

  uint64_t word = 0;
};

// A slot is 0, or has the upper half of a key's hash, the number of further cache lines that the
// item reaches into (at most 7), and the item's offset in the ring.
inline constexpr size_t kItemAlignment = 4;
inline constexpr int kOffsetBits = 29;
inline constexpr size_t kMostLines = 7;

inline uint64_t TagOf(uint64_t hash) { return hash >> 32 | 1; }
inline size_t OffsetOf(uint64_t slot) {
  return (slot & ((uint64_t{1} << kOffsetBits) - 1)) * kItemAlignment;
}
inline uint64_t MakeSlot(uint64_t hash, size_t offset, size_t bytes) {
  const uint64_t lines = std::min((offset % kLineBytes + bytes - 1) / kLineBytes, kMostLines);
  return TagOf(hash) << 32 | lines << kOffsetBits | offset / kItemAlignment;
}
// The bucket where the search for a key begins. A slot can stand in for the hash.
inline size_t HomeOf(uint64_t hash, size_t buckets) { return Spread(TagOf(hash) << 32, buckets); }

// One cache line of the index. A key whose bucket is full goes to the next that has room.
struct alignas(kLineBytes) Bucket {
  static constexpr size_t kSlots = 7;
  static constexpr size_t kMostProbes = 128;
  static constexpr uint8_t kMostHeat = 3;

  // A bit for each slot with the tag of `hash`. It takes no branch, as none could be predicted.
  unsigned Matches(uint64_t hash) const {
    unsigned matches = 0;
#pragma GCC unroll 7
    for (size_t i = 0; i < kSlots; ++i) {
      matches |= unsigned{slots[i].load(std::memory_order_relaxed) >> 32 == TagOf(hash)} << i;
    }
    return matches;
  }

  std::array<std::atomic<uint64_t>, kSlots> slots;
  // Recent reads of each item. It only guides eviction, so a reader may leave it as it is.
  std::array<std::atomic<uint8_t>, kSlots> heat;
  // How many keys passed this bucket because it was full. A search ends where there are none.
  std::atomic<uint8_t> passed;
};
static_assert(sizeof(Bucket) == kLineBytes);

// An item is this header, the key, the decoded value and the zstd frame. Of a compressed value it
// may hold either form or both. It never changes once a slot points to it.
struct ItemHeader {
  static constexpr size_t kBytes = 20;  // Without the padding at the end of the struct.

  size_t value_bytes() const { return decoded != 0 ? size_t{length} : 0; }
  size_t item_bytes() const {
    const size_t bytes = kBytes + key_bytes + value_bytes() + frame_bytes;
    return (bytes + kItemAlignment - 1) / kItemAlignment * kItemAlignment;
  }

  uint64_t index;
  uint64_t key_bytes : 13;
  uint64_t length : 25;
  uint64_t frame_bytes : 24;
  uint64_t decoded : 1;
  uint64_t compressed : 1;
  uint32_t checksum;
};

}  // namespace qs::internal::hot
