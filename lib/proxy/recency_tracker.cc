#include "lib/proxy/recency_tracker.h"

#include <algorithm>
#include <vector>

#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr size_t kBucketSlots = 8;  // One cache line.

// A slot holds the top 33 bits of the key's hash, which also choose its bucket; the number of
// reads, 0 in an empty slot; and the time of the last, modulo 2^28.
constexpr int kTimeBits = 28;
constexpr int kTagShift = 31;
constexpr uint64_t kTimeMask = (uint64_t{1} << kTimeBits) - 1;

uint64_t Reads(uint64_t slot) { return slot >> kTimeBits & 7; }
bool Holds(uint64_t slot, uint64_t hash) {
  return slot >> kTagShift == hash >> kTagShift && Reads(slot) != 0;
}

int64_t Age(uint64_t slot, uint64_t now) {
  constexpr int64_t kFuture = int64_t{1} << 22;  // How far a read may be ahead of `now`.
  return static_cast<int64_t>((now + kFuture - slot) & kTimeMask) - kFuture;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RecencyTracker>> RecencyTracker::Create(uint64_t keys) {
  // Beyond the upper bound, too few bits of a tag would be left to tell a bucket's keys apart.
  QS_ASSIGN_OR_RETURN(AtomicWords slots,
                      AtomicWords::Allocate(std::clamp<uint64_t>(keys, 1 << 16, 1 << 24)));
  return std::unique_ptr<RecencyTracker>(new RecencyTracker(std::move(slots)));
}

RecencyTracker::RecencyTracker(AtomicWords slots) : slots_(std::move(slots)) {}

AtomicWords::Word* RecencyTracker::Bucket(uint64_t hash) const {
  return slots_.data() + Spread(hash, slots_.size() / kBucketSlots) * kBucketSlots;
}

AtomicWords::Word& RecencyTracker::SlotFor(uint64_t hash) const {
  AtomicWords::Word* bucket = Bucket(hash);
  size_t found = kBucketSlots;
  for (size_t i = 0; i < kBucketSlots; ++i) {
    found = Holds(bucket[i].load(kRelaxed), hash) ? i : found;
  }
  if (found != kBucketSlots) return bucket[found];
  const auto age = [now = now()](const AtomicWords::Word& word) {
    const uint64_t slot = word.load(kRelaxed);
    return Reads(slot) == 0 ? INT64_MAX : Age(slot, now);
  };
  return *std::max_element(bucket, bucket + kBucketSlots,
                           [&](const auto& a, const auto& b) { return age(a) < age(b); });
}

void RecencyTracker::NoteRead(uint64_t hash) {
  AtomicWords::Word& word = SlotFor(hash);
  const uint64_t old = word.load(kRelaxed);
  const uint64_t reads = Holds(old, hash) ? std::min<uint64_t>(Reads(old), kMaxHits) + 1 : 1;
  const uint64_t slot = hash >> kTagShift << kTagShift | reads << kTimeBits | (now() & kTimeMask);
  if (slot != old) word.store(slot, kRelaxed);
}

std::optional<RecencyTracker::Memory> RecencyTracker::Recall(uint64_t hash, uint64_t now) const {
  const uint64_t slot = SlotFor(hash).load(kRelaxed);
  if (!Holds(slot, hash)) return std::nullopt;
  return Memory{Age(slot, now), static_cast<uint32_t>(Reads(slot) - 1)};
}

std::string RecencyTracker::Save(uint64_t most) const {
  const uint64_t saved_at = now();
  std::vector<uint64_t> slots;
  for (size_t i = 0; i < slots_.size(); ++i) {
    const uint64_t slot = slots_.data()[i].load(kRelaxed);
    if (Reads(slot) != 0) slots.push_back(slot);
  }
  if (slots.size() > most) {
    std::nth_element(slots.begin(), slots.begin() + static_cast<ptrdiff_t>(most), slots.end(),
                     [&](uint64_t a, uint64_t b) { return Age(a, saved_at) < Age(b, saved_at); });
    slots.resize(most);
  }
  std::string saved;
  PutFixed(saved, saved_at);
  for (const uint64_t slot : slots) PutFixed(saved, slot);
  return saved;
}

void RecencyTracker::Load(std::string_view saved) {
  ByteReader reader(saved);
  now_ = reader.Fixed<uint64_t>();
  while (!reader.empty()) {
    const auto slot = reader.Fixed<uint64_t>();
    SlotFor(slot).store(slot, kRelaxed);
  }
}

}  // namespace qs::internal
