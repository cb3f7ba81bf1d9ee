// The mix on a node that is applying writes, beside the same node at rest.
#include <algorithm>
#include <atomic>
#include <future>
#include <random>
#include <span>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "bench/compare/compare.h"
#include "bench/support/measure.h"

namespace qs::bench {
namespace {

constexpr int kBatchesPerSecond = 100;
constexpr size_t kBatchKeys = 50;
// In this time the write buffers fill and are flushed.
constexpr int kSeconds = 30;
// A role's probes, none of them used twice, come in bursts that are spread over that time.
constexpr int kBurstsPerSecond = 50;
constexpr size_t kBurstProbes = 2'000;
constexpr size_t kPhaseProbes = kSeconds * kBurstsPerSecond * kBurstProbes;

// The nodes take turns, so that they share one spell of writes.
std::vector<Latency> TimeBursts(const std::vector<Node*>& nodes, std::span<const Probe> probes) {
  std::vector<Samples> samples(nodes.size());
  for (Pace pace(kBurstsPerSecond); !probes.empty(); pace.Wait()) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      TimeReads(*nodes[i], probes.first(kBurstProbes), samples[i]);
    }
    probes = probes.subspan(kBurstProbes);
  }
  std::vector<Latency> latencies(nodes.size());
  std::ranges::transform(samples, latencies.begin(), &Samples::Summarize);
  return latencies;
}

// Overwrites keys at random, at a steady rate, until `stop`. Returns the keys written.
size_t Overwrite(Store& root, Synthetic data, const std::atomic<bool>& stop) {
  std::mt19937_64 random(data.version = std::random_device()());
  size_t keys = 0;
  for (Pace pace(kBatchesPerSecond); !stop; pace.Wait(), keys += kBatchKeys) {
    Batch batch;
    for (size_t i = 0; i < kBatchKeys; ++i) {
      const Record record = data.At(random() % data.keys);
      batch.Put(record.key, record.value);
    }
    Must(root.Write(batch));
  }
  return keys;
}

}  // namespace

void CompareBusyLookups(Subjects& subjects, Goals& goals) {
  const Synthetic& data = subjects.data();
  const std::vector<Probe> probes = data.Mix(3 * kPhaseProbes, data.keys, /*stream=*/1);
  const auto phase = [&](size_t number) {
    return std::span(probes).subspan(number * kPhaseProbes, kPhaseProbes);
  };
  subjects.GiveProxy({probes});
  Deployment& nodes = subjects.deployment();

  Table table({"mix, ns", "at rest: p50", "p99", "p99.9", "applying: p50", "p99", "p99.9"});
  std::vector<Node*> readers;
  for (const Role role : kRoles) {
    Samples warm_up;
    TimeReads(*readers.emplace_back(&subjects.node(role)), phase(0), warm_up);
  }
  AwaitIdle();
  const std::vector<Latency> resting = TimeBursts(readers, phase(1));
  std::atomic<bool> stop = false;
  const Stopwatch watch;
  auto writer =
      std::async(std::launch::async, Overwrite, std::ref(nodes.root()), data, std::cref(stop));
  const absl::Cleanup stop_on_failure = [&] { stop = true; };
  const std::vector<Latency> applying = TimeBursts(readers, phase(2));
  stop = true;
  const size_t keys = writer.get();
  nodes.CatchUp(*readers.back());
  Require(Ratio(keys, watch.seconds()) > 0.98 * kBatchesPerSecond * kBatchKeys,
          "the nodes did not keep up with the writes");

  std::vector<double> slowdowns;
  for (size_t i = 0; i < readers.size(); ++i) {
    const Latency& rest = resting[i];
    const Latency& busy = applying[i];
    table.Add({std::string(RoleName(kRoles[i])), Figure(rest.p50), Figure(rest.p99),
               Figure(rest.p999), Figure(busy.p50), Figure(busy.p99), Figure(busy.p999)});
    slowdowns.push_back(busy.p99 / rest.p99);
  }
  table.Print();
  goals.AtMost("mix while applying 5,000 keys a second: p99 over that at rest", 2, slowdowns);
}

}  // namespace qs::bench
