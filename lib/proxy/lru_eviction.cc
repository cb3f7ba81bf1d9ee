#include "lib/proxy/lru_eviction.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "lib/util/hash.h"
#include "qs/working_set.h"

namespace qs {
namespace internal {
namespace {

constexpr size_t kMaxSamples = size_t{1} << 17;
// Each repeated read makes a value count as more recently read, by this share of the number of
// cached values. So one pass over many keys does not push out those that are read often.
constexpr double kBonusPerHit = 0.5;

}  // namespace

void EvictionPlan::Count(const CachedValue& value, uint64_t bytes) {
  ++values_;
  bytes_[static_cast<size_t>(value.tier)] += static_cast<double>(bytes);
  if ((value.hash & sample_mask_) != 0) return;
  samples_.push_back({value, bytes});
  if (samples_.size() < kMaxSamples) return;
  sample_mask_ = sample_mask_ << 1 | 1;
  std::erase_if(samples_, [this](const Sample& s) { return (s.value.hash & sample_mask_) != 0; });
}

// Values that were read rank by their last read, and above all that were not, which rank by their
// write. Bits of the hash break ties.
uint64_t EvictionPlan::Rank(const CachedValue& value) const {
  constexpr int64_t kRead = int64_t{1} << 46;
  uint64_t rank = std::min<uint64_t>(value.index, kRead / 2);
  if (const std::optional<RecencyTracker::Memory> reads = tracker_.Recall(value.hash, now_)) {
    const double bonus = kBonusPerHit * static_cast<double>(values_) * reads->hits;
    rank = kRead - reads->age + static_cast<int64_t>(bonus);
  }
  return rank << 16 | (value.hash >> 16 & 0xffff);
}

double EvictionPlan::Drop(Tier tier, double bytes) {
  const double held = bytes_[static_cast<size_t>(tier)];
  uint64_t& cutoff = cutoffs_[static_cast<size_t>(tier)];
  if (bytes <= 0) return 0;
  if (bytes >= held) {
    cutoff = UINT64_MAX;
    return held;
  }
  std::vector<std::pair<uint64_t, double>> ranked;
  double sampled = 0;
  for (const Sample& sample : samples_) {
    if (sample.value.tier != tier) continue;
    sampled += ranked.emplace_back(Rank(sample.value), sample.bytes).second;
  }
  std::sort(ranked.begin(), ranked.end());
  double left = bytes * (sampled / held);
  for (auto it = ranked.begin(); it != ranked.end() && left > 0; ++it) {
    left -= it->second;
    cutoff = it->first + 1;
  }
  return bytes;
}

}  // namespace internal

double SimulateHitRatio(std::span<const uint64_t> accesses, uint64_t capacity) {
  using internal::EvictionPlan;
  const auto tracker =
      internal::RecencyTracker::Create(4 * std::min<uint64_t>(capacity, accesses.size()));
  if (accesses.empty() || !tracker.ok()) return 0;
  absl::flat_hash_set<uint64_t> cached;
  uint64_t hits = 0;
  for (const uint64_t key : accesses) {
    const uint64_t hash = internal::Hash({reinterpret_cast<const char*>(&key), sizeof(key)});
    (*tracker)->NoteRead(hash);
    if (!cached.insert(hash).second) {
      ++hits;
      continue;
    }
    (*tracker)->NoteMiss();
    if (cached.size() <= capacity) continue;

    EvictionPlan plan(**tracker);
    for (const uint64_t held : cached) plan.Count({held}, 1);
    plan.Drop(internal::Tier::kOrdinary,
              plan.bytes() - internal::kEvictionTarget * static_cast<double>(capacity));
    absl::erase_if(cached, [&](uint64_t held) { return plan.ShouldEvict({held}); });
  }
  return static_cast<double>(hits) / static_cast<double>(accesses.size());
}

}  // namespace qs
