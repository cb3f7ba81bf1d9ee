// The groups of rows of the read benchmark. Each checks the answers that it times.
#pragma once

#include <random>

#include "bench/compare/goals.h"
#include "bench/reads/arena.h"

namespace qs::bench {

// With every value in memory.
void TimePointReads(Arena& arena, Goals& goals);
void TimeScans(Arena& arena);
void TimeWholeDataCalls(Arena& arena);
// With the budget that 1 GiB is for 10 million keys.
void TimeReadsBeyondMemory(Arena& arena);
// It leaves other values in the nodes than in the peers, so it comes last.
void TimeReadsUnderWrites(Arena& arena, Goals& goals);

// Random keys from among the `population` most popular, which lie anywhere.
inline Keys PresentKeys(const DataSet& data, size_t population,
                        size_t count = DataSet::kStreamKeys) {
  const std::vector<uint32_t> ranks = Shuffled(data.size, 2);
  std::mt19937_64 random(population + count);
  return {count, [&](size_t /*i*/) { return data.key(ranks[random() % population]); }};
}

// Neither costs a call unless it fails.
inline void Expect(bool right) {
  if (!right) [[unlikely]]
    Require(false, "a wrong answer");
}
template <typename T>
bool Found(const absl::StatusOr<std::optional<T>>& result) {
  if (!result.ok()) [[unlikely]]
    Check(result.status());
  return result->has_value();
}

}  // namespace qs::bench
