// The mix on a node that is applying writes, beside the same node at rest.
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
constexpr size_t kRounds = 6;
constexpr size_t kRoundProbes = 1'500'000;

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
  // Each round has probes of its own, and the first two warm the caches.
  const std::vector<Probe> probes = data.Mix(2 * (kRounds + 1) * kRoundProbes, data.keys, 1);
  const auto round = [&](size_t number) {
    return std::span(probes).subspan(number * kRoundProbes, kRoundProbes);
  };
  subjects.GiveProxy({probes});
  Deployment& nodes = subjects.deployment();

  Table table({"mix, ns", "at rest: p50", "p99", "p99.9", "applying: p50", "p99", "p99.9",
               "keys a second"});
  std::vector<double> slowdowns;
  for (const Role role : kRoles) {
    Node& node = subjects.node(role);
    Samples warm_up;
    Samples resting;
    Samples applying;
    TimeReads(node, std::span(probes).first(2 * kRoundProbes), warm_up);
    AwaitIdle();
    size_t keys = 0;
    double seconds = 0;
    for (size_t i = 1; i <= kRounds; ++i) {
      TimeReads(node, round(2 * i), resting);
      std::atomic<bool> stop = false;
      const Stopwatch watch;
      auto writer =
          std::async(std::launch::async, Overwrite, std::ref(nodes.root()), data, std::cref(stop));
      {
        const absl::Cleanup stop_writing = [&] { stop = true; };
        TimeReads(node, round(2 * i + 1), applying);
      }
      keys += writer.get();
      nodes.CatchUp(node);
      seconds += watch.seconds();
    }
    const Latency rest = resting.Summarize();
    const Latency busy = applying.Summarize();
    table.Add({std::string(RoleName(role)), Figure(rest.p50), Figure(rest.p99), Figure(rest.p999),
               Figure(busy.p50), Figure(busy.p99), Figure(busy.p999),
               Figure(Ratio(keys, seconds))});
    slowdowns.push_back(busy.p99 / rest.p99);
  }
  table.Print();
  goals.AtMost("mix while applying 5,000 keys a second: p99 over that at rest", 2, slowdowns);
}

}  // namespace qs::bench
