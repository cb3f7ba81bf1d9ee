#include "bench/reads/race.h"

#include <algorithm>

#include "bench/support/measure.h"

namespace qs::bench {
namespace {

constexpr size_t kTurns = 7;
constexpr double kTurnNanoseconds = 40e6;

struct Lane {
  const Runner& runner;
  size_t next = 0;
  size_t count = 1;
  std::vector<double> turns = {};

  double Run(size_t operations) {
    const Stopwatch watch;
    runner(next, operations);
    next += operations;
    return watch.nanoseconds();
  }

  void TakeTurn(Statistic statistic) {
    if (statistic == Statistic::kMean) return turns.push_back(Ratio(Run(count), count));
    Samples samples;
    for (size_t i = 0; i < count; ++i) samples.Time([&] { runner(next++, 1); });
    turns.push_back(samples.Summarize().p99);
  }
};

}  // namespace

std::vector<double> Race(const std::vector<Runner>& runners, const RaceRules& rules) {
  std::vector<Lane> lanes;
  lanes.reserve(runners.size());
  for (const Runner& runner : runners) {
    Lane& lane = lanes.emplace_back(Lane{runner});
    if (!runner) continue;
    lane.Run(rules.warm_up);
    if (rules.count != 0) lane.count = rules.count;
    while (rules.count == 0 && lane.Run(lane.count) < kTurnNanoseconds * 0.7) lane.count *= 2;
  }
  for (size_t turn = 0; turn < kTurns; ++turn) {
    for (Lane& lane : lanes) {
      if (lane.runner) lane.TakeTurn(rules.statistic);
    }
  }
  std::vector<double> medians;
  for (Lane& lane : lanes) {
    std::ranges::sort(lane.turns);
    medians.push_back(lane.runner ? lane.turns[kTurns / 2] : 0);
  }
  return medians;
}

}  // namespace qs::bench
