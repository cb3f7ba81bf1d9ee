// Times several ways of doing one thing, in turns, since a shared machine's speed drifts.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace qs::bench {

// Does the operations numbered `first` to `first + count - 1`. Null sits a race out.
using Runner = std::function<void(size_t first, size_t count)>;

// `operation` takes a number, and is inlined into the loop.
template <typename Operation>
Runner Loop(Operation operation) {
  return [operation](size_t first, size_t count) mutable {
    for (size_t i = first; i < first + count; ++i) operation(i);
  };
}

enum class Statistic : bool { kMean, kP99 };

struct RaceRules {
  Statistic statistic = Statistic::kMean;
  size_t warm_up = 0;  // Operations before any is timed.
  size_t count = 0;    // Operations in a turn; 0 for as many as take 40 ms.
};

// The nanoseconds of an operation for each runner, as the median of seven turns; 0 for a null one.
// No runner is given a number twice.
std::vector<double> Race(const std::vector<Runner>& runners, const RaceRules& rules);

}  // namespace qs::bench
