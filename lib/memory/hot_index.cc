#include "lib/memory/hot_index.h"

#include <algorithm>

#include "lib/memory/atomic_words.h"
#include "lib/util/check.h"

namespace qs::internal::hot {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// Adds `change` to the count of each bucket from the slot's home up to the one that holds it. A
// count that has reached its maximum stays there, as its true value is no longer known.
void CountPassing(std::span<Bucket> buckets, uint64_t slot, const Bucket& holder, int change) {
  for (size_t at = HomeOf(slot, buckets.size()); &buckets[at] != &holder;) {
    const uint8_t passed = buckets[at].passed.load(kRelaxed);
    if (passed != UINT8_MAX) buckets[at].passed.store(passed + change, kRelaxed);
    if (++at == buckets.size()) at = 0;
  }
}

bool Place(std::span<Bucket> buckets, uint64_t slot, uint8_t heat) {
  size_t at = HomeOf(slot, buckets.size());
  for (size_t probes = 0; probes < Bucket::kMostProbes; ++probes) {
    Bucket& bucket = buckets[at];
    unsigned empty = 0;
    for (size_t i = 0; i < Bucket::kSlots; ++i) {
      empty |= unsigned{bucket.slots[i].load(kRelaxed) == 0} << i;
    }
    if (empty != 0) {
      CountPassing(buckets, slot, bucket, 1);
      bucket.heat[std::countr_zero(empty)].store(heat, kRelaxed);
      bucket.slots[std::countr_zero(empty)].store(slot, std::memory_order_release);
      return true;
    }
    if (++at == buckets.size()) at = 0;
  }
  return false;
}

}  // namespace

// Leaves room for a quarter more keys. A large index is a whole number of huge pages.
size_t HashIndex::BytesFor(size_t keys) {
  const size_t bytes = (keys * 5 / MostKeysIn(4) + 4) * sizeof(Bucket);
  if (bytes < kHugePageBytes * 3 / 4) return bytes;
  const size_t pages = bytes / kHugePageBytes;
  const bool enough = MostKeysIn(pages * kHugePageBytes / sizeof(Bucket)) > keys + keys / 8;
  return (enough ? pages : pages + 1) * kHugePageBytes;
}

bool HashIndex::Add(uint64_t slot, uint8_t heat) {
  if (full()) Resize(bytes_after_add());
  if (full() || !Place(buckets(), slot, heat)) return false;
  ++size_;
  return true;
}

void HashIndex::Remove(Cell cell) {
  const uint64_t slot = cell.slot().load(kRelaxed);
  cell.slot().store(0, kRelaxed);
  CountPassing(buckets(), slot, *cell.bucket, -1);
  --size_;
}

void HashIndex::ShrinkIfSparse() {
  if (!shared_ && BytesFor(size_) < bytes() / 2) Resize(BytesFor(size_));
}

void HashIndex::Clear() {
  size_ = 0;
  SwitchPlace(0);
}

void HashIndex::Forget() {
  size_ = 0;
  state_ = {};
}

std::span<Bucket> HashIndex::PrepareOtherPlace(size_t bytes) {
  QS_DCHECK(bytes <= place_bytes_);
  const uint64_t place = 1 - state_.place();
  const bool huge = bytes >= kHugePageBytes;
  if (!shared_) {
    UseHugePages(PlaceAt(place), place_bytes_, huge);
  } else if (bytes > touched_[place]) {
    touched_[place] = bytes;
    if (huge) FillWithHugePages(PlaceAt(place), bytes);
  }
  return {PlaceAt(place), bytes / sizeof(Bucket)};
}

void HashIndex::Empty(std::span<Bucket> place) {
  if (shared_) return ZeroWords(place.data(), place.size_bytes());
  UseHugePages(place.data(), place_bytes_, false);  // A late reader may yet touch it.
  ZeroPages(place.data(), place_bytes_);
}

void HashIndex::Resize(size_t bytes) {
  const std::span<Bucket> resized = PrepareOtherPlace(bytes);
  for (const Bucket& bucket : buckets()) {
    for (size_t i = 0; i < Bucket::kSlots; ++i) {
      const uint64_t slot = bucket.slots[i].load(kRelaxed);
      if (slot != 0 && !Place(resized, slot, bucket.heat[i].load(kRelaxed))) {
        return Empty(resized);
      }
    }
  }
  SwitchPlace(resized.size());
}

void HashIndex::SwitchPlace(size_t buckets) {
  const std::span<Bucket> old = this->buckets();
  Publish(1 - state_.place(), buckets);
  Empty(old);
}

void HashIndex::Publish(uint64_t place, uint64_t buckets) {
  state_ = state_.Next(place, buckets);
  published_.store(state_.word, std::memory_order_release);
  // A reader that sees any later write must also see the new version.
  std::atomic_thread_fence(std::memory_order_release);
}

}  // namespace qs::internal::hot
