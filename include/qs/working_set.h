// Sizing a proxy's cache from an access log.
#pragma once

#include <cstdint>
#include <span>

namespace qs {

// Replays `accesses` through the proxy's own recency tracker and eviction policy, with room for
// `capacity` values of one size, and returns the share that hit. Equal numbers are equal keys. The
// cache starts empty, so a key's first access is a miss.
double SimulateHitRatio(std::span<const uint64_t> accesses, uint64_t capacity);

}  // namespace qs
