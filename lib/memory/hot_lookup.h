// Lookups in the hot table. They need nothing but its memory, so attached processes run them too.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "lib/memory/hot_layout.h"
#include "lib/memory/racy.h"

namespace qs::internal {

// How a caller wants a value that the root compressed. Other values have only one form.
enum class Form : uint8_t { kDecoded, kStored };

namespace hot {

enum class Held : uint8_t {
  kNo,
  kYes,
  kInOtherForm,
  kUnsure,   // The shard kept changing.
  kDamaged,  // Only with Bounds::kChecked.
};

// Takes no lock, and never waits for a writer. Only a trusted lookup writes, to the heat of the
// item that it finds. Thread-safe. `hash` is Hash(key).
template <Bounds kBounds>
class Lookup {
 public:
  Lookup() = default;
  Lookup(char* mapping, const Geometry& geometry)
      : states_(reinterpret_cast<std::atomic<uint64_t>*>(mapping)),
        shards_(mapping + geometry.first_shard),
        shard_mask_(geometry.shards - 1),
        geometry_(geometry) {}

  // Calls `copy(header, bytes, size)`, which must use CopyRacily or ViewRacily. It may be called
  // several times and with any bytes; only the last call before a result of kYes counts.
  template <typename Copy>
  Held Find(std::string_view key, uint64_t hash, Form form, const Copy& copy) const {
    constexpr int kTries = 8;
    for (int tries = 0; tries < kTries; ++tries) {
      const State state = StateOf(hash);
      const Held held = Search(state, key, hash, form, copy);
      if (Unchanged(hash, state)) [[likely]] {
        return held;
      }
    }
    return Held::kUnsure;
  }

  // Finding a key takes two cache misses, one after the other. To overlap those of several keys,
  // call the first of these for all of them, then the second, and then Find.
  void PrefetchBucket(uint64_t hash) const { PrefetchLine(&HomeBucket(hash)); }
  void PrefetchItem(uint64_t hash) const {
    const Bucket* bucket = &HomeBucket(hash);
    unsigned matches = bucket->Matches(hash);
    if (matches == 0) {
      matches = (++bucket)->Matches(hash);  // The mapping goes on beyond the last bucket.
      if (matches == 0) return;
    }
    PrefetchLines(hash, bucket->slots[std::countr_zero(matches)].load(std::memory_order_relaxed));
  }

  // False only if the key is not held.
  bool MayHold(uint64_t hash) const {
    const Bucket& bucket = HomeBucket(hash);
    return bucket.Matches(hash) != 0 || bucket.passed.load(std::memory_order_relaxed) != 0;
  }

  // Counts a read that another process has made of the key.
  void NoteRead(uint64_t hash) const {
    Bucket* bucket = &HomeBucket(hash);
    for (size_t probes = 0; probes < 2; ++probes, ++bucket) {
      if (const unsigned matches = bucket->Matches(hash); matches != 0) {
        return Warm(bucket->heat[std::countr_zero(matches)]);
      }
    }
  }

 private:
  static constexpr bool kChecked = kBounds == Bounds::kChecked;

  static void Warm(std::atomic<uint8_t>& heat) {
    const uint8_t before = heat.load(std::memory_order_relaxed);
    if (before < Bucket::kMostHeat) heat.store(before + 1, std::memory_order_relaxed);
  }

  State StateOf(uint64_t hash) const {
    return {states_[hash & shard_mask_].load(std::memory_order_acquire)};
  }
  bool Unchanged(uint64_t hash, State state) const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return states_[hash & shard_mask_].load(std::memory_order_relaxed) == state.word;
  }
  bool OverrunsIndex(State state) const {
    return kChecked && state.buckets() * sizeof(Bucket) > geometry_.index_bytes;
  }
  bool OverrunsRing(uint64_t slot, size_t bytes) const {
    return kChecked && OffsetOf(slot) + bytes > geometry_.ring_bytes;
  }
  char* RingOf(uint64_t hash) const {
    return shards_ + (hash & shard_mask_) * geometry_.shard_bytes;
  }
  Bucket* IndexOf(uint64_t hash, State state) const {
    return reinterpret_cast<Bucket*>(RingOf(hash) + geometry_.ring_bytes +
                                     state.place() * geometry_.index_bytes);
  }
  Bucket& HomeBucket(uint64_t hash) const {
    const State state = StateOf(hash);
    return IndexOf(hash, state)[OverrunsIndex(state) ? 0 : HomeOf(hash, state.buckets())];
  }

  // Returns the item. A prefetch never faults, wherever the slot points.
  const char* PrefetchLines(uint64_t hash, uint64_t slot) const {
    const char* const item = RingOf(hash) + OffsetOf(slot);
    const size_t last = (slot >> kOffsetBits & kMostLines) * kLineBytes;
#pragma GCC unroll 8
    for (size_t line = 0; line <= kMostLines; ++line) {
      PrefetchLine(item + std::min(line * kLineBytes, last));
    }
    return item;
  }

  // The result means nothing unless the state is unchanged afterwards.
  template <typename Copy>
  Held Search(State state, std::string_view key, uint64_t hash, Form form, const Copy& copy) const {
    if (OverrunsIndex(state)) return Held::kDamaged;
    Bucket* const index = IndexOf(hash, state);
    size_t at = HomeOf(hash, state.buckets());
    PrefetchLine(&index[at + 1]);  // About one key in twelve has had to move on to it.
    for (size_t probes = 0; probes < Bucket::kMostProbes; ++probes) {
      Bucket& bucket = index[at];
      for (unsigned matches = bucket.Matches(hash); matches != 0; matches &= matches - 1) {
        const int i = std::countr_zero(matches);
        const uint64_t slot = bucket.slots[i].load(std::memory_order_acquire);
        if (slot >> 32 != TagOf(hash)) continue;
        if (OverrunsRing(slot, ItemHeader::kBytes)) return Held::kDamaged;
        const char* const item = PrefetchLines(hash, slot);
        ItemHeader header;
        CopyRacily(&header, item, ItemHeader::kBytes);
        if (!Unchanged(hash, state)) return Held::kUnsure;  // The sizes may be anything.
        if (OverrunsRing(slot, header.item_bytes())) return Held::kDamaged;
        const char* const held_key = item + ItemHeader::kBytes;
        if (ViewRacily(held_key, header.key_bytes) != key) continue;
        if constexpr (!kChecked) Warm(bucket.heat[i]);
        return CopyValue(header, held_key + key.size(), form, copy);
      }
      if (bucket.passed.load(std::memory_order_relaxed) == 0) break;
      if (++at >= state.buckets()) at = 0;
    }
    return Held::kNo;
  }

  template <typename Copy>
  static Held CopyValue(const ItemHeader& header, const char* from, Form form, const Copy& copy) {
    size_t size = header.length;
    if (form == Form::kStored && header.compressed != 0) {
      if (header.frame_bytes == 0) return Held::kInOtherForm;
      from += header.value_bytes();
      size = header.frame_bytes;
    } else if (header.decoded == 0) {
      return Held::kInOtherForm;
    }
    copy(header, from, size);
    return Held::kYes;
  }

  std::atomic<uint64_t>* states_ = nullptr;
  char* shards_ = nullptr;
  size_t shard_mask_ = 0;
  Geometry geometry_;
};

}  // namespace hot
}  // namespace qs::internal
