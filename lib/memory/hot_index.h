// The writer's side of one shard's hash index.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/memory/hot_layout.h"

namespace qs::internal::hot {

// Also owns the shard's state word. One writer at a time; readers may come at any moment.
class HashIndex {
 public:
  // One slot of one bucket.
  struct Cell {
    explicit operator bool() const { return bucket != nullptr; }
    std::atomic<uint64_t>& slot() const { return bucket->slots[number]; }
    std::atomic<uint8_t>& heat() const { return bucket->heat[number]; }

    Bucket* bucket = nullptr;
    size_t number = 0;
  };

  // `places` has room for two indexes of `place_bytes`.
  HashIndex(std::atomic<uint64_t>& state, char* places, size_t place_bytes, bool shared)
      : published_(state), places_(places), place_bytes_(place_bytes), shared_(shared) {}

  size_t size() const { return size_; }
  std::span<Bucket> buckets() const { return {PlaceAt(state_.place()), state_.buckets()}; }
  size_t bytes() const { return buckets().size_bytes(); }
  // What bytes() will be after one more Add. It may be more than the index can have.
  size_t bytes_after_add() const { return full() ? BytesFor(size_ + 1) : bytes(); }
  // Shared memory that an earlier index took, and that cannot be given back.
  size_t idle_bytes() const { return shared_ ? touched_[0] + touched_[1] - bytes() : 0; }
  size_t max_bytes() const { return place_bytes_; }

  // The slot with the tag of `hash` whose item's offset satisfies `accept`.
  template <typename Accept>
  Cell Find(uint64_t hash, const Accept& accept) const {
    const std::span<Bucket> all = buckets();
    size_t at = HomeOf(hash, all.size());
    for (size_t probes = 0; probes < Bucket::kMostProbes && size_ != 0; ++probes) {
      for (unsigned matches = all[at].Matches(hash); matches != 0; matches &= matches - 1) {
        const Cell cell{&all[at], static_cast<size_t>(std::countr_zero(matches))};
        if (accept(OffsetOf(cell.slot().load(std::memory_order_relaxed)))) return cell;
      }
      if (all[at].passed.load(std::memory_order_relaxed) == 0) break;
      if (++at == all.size()) at = 0;
    }
    return {};
  }

  // Fails only among keys that were made to collide.
  bool Add(uint64_t slot, uint8_t heat);
  void Remove(Cell cell);
  void ShrinkIfSparse();
  void Clear();
  // Clear, for an index whose memory has been replaced with zeros.
  void Forget();
  // Has the lookups in progress start again. Call it before reusing the memory of an item.
  void AdvanceVersion() { Publish(state_.place(), state_.buckets()); }

 private:
  static size_t MostKeysIn(size_t buckets) { return buckets * Bucket::kSlots * 3 / 4; }
  bool full() const { return size_ >= MostKeysIn(state_.buckets()); }
  Bucket* PlaceAt(uint64_t place) const {
    return reinterpret_cast<Bucket*>(places_ + place * place_bytes_);
  }
  static size_t BytesFor(size_t keys);
  void Resize(size_t bytes);
  // Switches readers to the other place, and empties this one.
  void SwitchPlace(size_t buckets);
  // Readies the other place, which is empty, for an index of `bytes`.
  std::span<Bucket> PrepareOtherPlace(size_t bytes);
  void Empty(std::span<Bucket> place);
  void Publish(uint64_t place, uint64_t buckets);

  std::atomic<uint64_t>& published_;
  char* const places_;
  const size_t place_bytes_;
  const bool shared_;
  std::array<size_t, 2> touched_ = {};  // Of each place, if they are shared.
  State state_;
  size_t size_ = 0;
};

}  // namespace qs::internal::hot
