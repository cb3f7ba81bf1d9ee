// LRU eviction: ranks a proxy's values by how recently and how often they were read, and draws a
// cutoff. Evictor applies it in a compaction filter. It knows nothing of disks, so SimulateHitRatio
// runs the very same code.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <vector>

#include "lib/proxy/recency_tracker.h"
#include "qs/types.h"

namespace qs::internal {

// A pass evicts down to this share of the soft limit. Lower would cost hits, and higher would
// rewrite the cache more often.
inline constexpr double kEvictionTarget = 0.96;

// Values are evicted tier by tier, and by rank within a tier. See sliding_window.h.
enum class Tier : uint8_t {
  kUnread,
  kUnreadInWindow,  // Only those that a replica is known to hold.
  kOrdinary,
  kWindow,
  kPinned,
};
inline constexpr size_t kTiers = 5;

struct CachedValue {
  uint64_t hash = 0;  // Of the key.
  Index index = 0;
  Tier tier = Tier::kOrdinary;
};

// One pass: Count every value, say how much to Drop from each tier, then ask about each value.
// Its memory is bounded, since it keeps only a sample of a large cache.
class EvictionPlan {
 public:
  explicit EvictionPlan(const RecencyTracker& tracker) : tracker_(tracker), now_(tracker.now()) {}

  void Count(const CachedValue& value, uint64_t bytes);
  uint64_t values() const { return values_; }
  double bytes() const { return std::accumulate(bytes_.begin(), bytes_.end(), 0.0); }
  double bytes(Tier tier) const { return bytes_[static_cast<size_t>(tier)]; }

  // Marks the lowest-ranked `bytes` of a tier for eviction, in place of any marked before. Returns
  // how many of those bytes the tier had.
  double Drop(Tier tier, double bytes);

  // Safe from any thread. A value that has been read since the plan was made is spared, unless its
  // whole tier goes.
  bool ShouldEvict(const CachedValue& value) const {
    return Rank(value) < cutoffs_[static_cast<size_t>(value.tier)];
  }

 private:
  struct Sample {
    CachedValue value;
    uint64_t bytes;
  };

  uint64_t Rank(const CachedValue& value) const;

  const RecencyTracker& tracker_;
  const uint64_t now_;
  uint64_t values_ = 0;
  std::array<double, kTiers> bytes_{};
  std::array<uint64_t, kTiers> cutoffs_{};
  std::vector<Sample> samples_;
  uint64_t sample_mask_ = 0;  // The sample is the values whose hash has none of these bits.
};

}  // namespace qs::internal
