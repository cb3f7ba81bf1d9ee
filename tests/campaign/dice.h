#pragma once

#include <cstdint>
#include <random>

#include "absl/time/time.h"

namespace qs::campaign {

// Seeded choices that are the same with every standard library. Not thread-safe.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint64_t Next() { return engine_(); }
  uint64_t Below(uint64_t bound) { return Next() % bound; }
  uint64_t Between(uint64_t least, uint64_t most) { return least + Below(most - least + 1); }
  bool OneIn(uint64_t chances) { return Below(chances) == 0; }
  absl::Duration Milliseconds(uint64_t least, uint64_t most) {
    return absl::Milliseconds(Between(least, most));
  }

  template <typename Range>
  auto& Pick(Range& range) {
    return range[Below(std::size(range))];
  }
  // Picks in proportion to each element's `weight`.
  template <typename Range>
  auto& Weighted(Range& range) {
    uint64_t total = 0;
    for (const auto& element : range) total += element.weight;
    auto it = std::begin(range);
    for (uint64_t left = Below(total); left >= it->weight; ++it) left -= it->weight;
    return *it;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace qs::campaign
