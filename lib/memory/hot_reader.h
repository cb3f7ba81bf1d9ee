// The layout of the hot table's memory, and the lookups, which need nothing but that memory.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "absl/base/config.h"
#include "lib/memory/atomic_words.h"
#include "lib/storage/record.h"
#include "lib/util/hash.h"

namespace qs::internal {

// How a caller wants a value that the root compressed. Other values have only one form.
enum class Form : uint8_t { kDecoded, kStored };

namespace hot {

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
inline constexpr size_t kLineBytes = 64;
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

  Index index;
  uint64_t key_bytes : 13;
  uint64_t length : 25;
  uint64_t frame_bytes : 24;
  uint64_t decoded : 1;
  uint64_t compressed : 1;
  uint32_t checksum;
};

// As under any seqlock, a reader may copy bytes while they are overwritten, and then discards them.
// ThreadSanitizer accepts that only of atomics, which are several times slower than memcpy.
#ifdef ABSL_HAVE_THREAD_SANITIZER
inline void CopyRacily(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    const char byte = __atomic_load_n(static_cast<const char*>(from) + i, __ATOMIC_RELAXED);
    __atomic_store_n(static_cast<char*>(to) + i, byte, __ATOMIC_RELAXED);
  }
}
inline std::string ViewRacily(const char* from, size_t bytes) {
  std::string copy(bytes, '\0');
  CopyRacily(copy.data(), from, bytes);
  return copy;
}
#else
inline void CopyRacily(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
inline std::string_view ViewRacily(const char* from, size_t bytes) { return {from, bytes}; }
#endif

}  // namespace hot

// Takes no lock, and never waits for a writer. Thread-safe. `hash` is Hash(key).
class HotReader {
 public:
  enum class Held : uint8_t { kNo, kYes, kInOtherForm };

  HotReader(char* mapping, const hot::Geometry& geometry)
      : states_(reinterpret_cast<std::atomic<uint64_t>*>(mapping)),
        shards_(mapping + geometry.first_shard),
        shard_mask_(geometry.shards - 1),
        geometry_(geometry) {}

  // Unless the result is kYes, `bytes` and `id` may have been overwritten with anything.
  Held Find(std::string_view key, uint64_t hash, Form form, std::string& bytes, ValueId& id) const {
    constexpr int kTries = 8;
    for (int tries = 0; tries < kTries; ++tries) {
      const hot::State state = StateOf(hash);
      const Held held = Search(state, key, hash, form, bytes, id);
      if (Unchanged(hash, state)) [[likely]] {
        return held;
      }
    }
    return Held::kNo;
  }

  // Finding a key takes two cache misses, one after the other. To overlap those of several keys,
  // call the first of these for all of them, then the second, and then Find.
  void PrefetchBucket(uint64_t hash) const { PrefetchLine(&HomeBucket(hash)); }
  void PrefetchItem(uint64_t hash) const {
    const hot::Bucket* bucket = &HomeBucket(hash);
    unsigned matches = bucket->Matches(hash);
    if (matches == 0) {
      matches = (++bucket)->Matches(hash);  // The mapping goes on beyond the last bucket.
      if (matches == 0) return;
    }
    PrefetchLines(hash, bucket->slots[std::countr_zero(matches)].load(std::memory_order_relaxed));
  }

  // False only if the key is not held.
  bool MayHold(uint64_t hash) const {
    const hot::Bucket& bucket = HomeBucket(hash);
    return bucket.Matches(hash) != 0 || bucket.passed.load(std::memory_order_relaxed) != 0;
  }

 private:
  hot::State StateOf(uint64_t hash) const {
    return {states_[hash & shard_mask_].load(std::memory_order_acquire)};
  }
  bool Unchanged(uint64_t hash, hot::State state) const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return states_[hash & shard_mask_].load(std::memory_order_relaxed) == state.word;
  }
  char* RingOf(uint64_t hash) const {
    return shards_ + (hash & shard_mask_) * geometry_.shard_bytes;
  }
  hot::Bucket* IndexOf(uint64_t hash, hot::State state) const {
    return reinterpret_cast<hot::Bucket*>(RingOf(hash) + geometry_.ring_bytes +
                                          state.place() * geometry_.index_bytes);
  }
  const hot::Bucket& HomeBucket(uint64_t hash) const {
    const hot::State state = StateOf(hash);
    return IndexOf(hash, state)[hot::HomeOf(hash, state.buckets())];
  }

  // Returns the item.
  const char* PrefetchLines(uint64_t hash, uint64_t slot) const {
    const char* const item = RingOf(hash) + hot::OffsetOf(slot);
    const size_t last = (slot >> hot::kOffsetBits & hot::kMostLines) * hot::kLineBytes;
#pragma GCC unroll 8
    for (size_t line = 0; line <= hot::kMostLines; ++line) {
      PrefetchLine(item + std::min(line * hot::kLineBytes, last));
    }
    return item;
  }

  // The result means nothing unless the state is unchanged afterwards.
  Held Search(hot::State state, std::string_view key, uint64_t hash, Form form, std::string& bytes,
              ValueId& id) const {
    hot::Bucket* const index = IndexOf(hash, state);
    size_t at = hot::HomeOf(hash, state.buckets());
    PrefetchLine(&index[at + 1]);  // About one key in twelve has had to move on to it.
    for (size_t probes = 0; probes < hot::Bucket::kMostProbes; ++probes) {
      hot::Bucket& bucket = index[at];
      for (unsigned matches = bucket.Matches(hash); matches != 0; matches &= matches - 1) {
        const int i = std::countr_zero(matches);
        const uint64_t slot = bucket.slots[i].load(std::memory_order_acquire);
        if (slot >> 32 != hot::TagOf(hash)) continue;
        const char* const item = PrefetchLines(hash, slot);
        hot::ItemHeader header;
        hot::CopyRacily(&header, item, hot::ItemHeader::kBytes);
        if (!Unchanged(hash, state)) return Held::kNo;  // The sizes may be anything.
        const char* const held_key = item + hot::ItemHeader::kBytes;
        if (hot::ViewRacily(held_key, header.key_bytes) != key) continue;

        const uint8_t heat = bucket.heat[i].load(std::memory_order_relaxed);
        if (heat < hot::Bucket::kMostHeat)
          bucket.heat[i].store(heat + 1, std::memory_order_relaxed);
        return CopyValue(header, held_key + key.size(), form, bytes, id);
      }
      if (bucket.passed.load(std::memory_order_relaxed) == 0) break;
      if (++at >= state.buckets()) at = 0;
    }
    return Held::kNo;
  }

  static Held CopyValue(const hot::ItemHeader& header, const char* from, Form form,
                        std::string& bytes, ValueId& id) {
    size_t size = header.length;
    if (form == Form::kStored && header.compressed != 0) {
      if (header.frame_bytes == 0) return Held::kInOtherForm;
      from += header.value_bytes();
      size = header.frame_bytes;
    } else if (header.decoded == 0) {
      return Held::kInOtherForm;
    }
    // A buffer of the right size is common, and assigning costs more than the copy.
    if (bytes.size() == size) {
      hot::CopyRacily(bytes.data(), from, size);
    } else {
      bytes.clear();
      bytes.append(hot::ViewRacily(from, size));
    }
    id = {header.index, static_cast<uint32_t>(header.length), header.checksum,
          header.compressed != 0 ? Encoding::kZstd : Encoding::kRaw};
    return Held::kYes;
  }

  std::atomic<uint64_t>* const states_;
  char* const shards_;
  const size_t shard_mask_;
  const hot::Geometry geometry_;
};

}  // namespace qs::internal
