// The public Get of Store, Replica and Proxy beside RocksDB, LMDB and a bare filter probe, on the
// same keys in one run. A row is WORKLOAD/SUBJECT, and shows the median of three repetitions.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "bench/data.h"
#include "bench/measure.h"
#include "bench/subjects.h"
#include "benchmark/benchmark.h"
#include "fmt/core.h"
#include "lib/read/bloom.h"

ABSL_FLAG(uint32_t, keys, 1'000'000, "How many keys to store");
ABSL_FLAG(std::string, dir, "", "Where to keep the loaded data for later runs");

namespace qs::bench {
namespace {

constexpr size_t kValueBytes = 290;
constexpr size_t kProbes = size_t{1} << 23;  // 256 MiB, far more than a CPU caches.
constexpr size_t kTimedCalls = 200'000;
constexpr int kRepetitions = 3;
constexpr double kMinSeconds = 0.2;
constexpr Role kRoles[] = {Role::kRoot, Role::kReplica, Role::kProxy};

struct Workload {
  std::string name;
  std::function<std::vector<Probe>()> generate;
  size_t warm_up = 0;
  // Set where caches go on warming, so that every subject gets the same probes, none of them twice.
  // Such a workload is not run again with two threads, which would find it easier.
  benchmark::IterationCount iterations = 0;
  std::vector<Probe> generated = {};

  const std::vector<Probe>& probes() {
    if (generated.empty()) generated = generate();
    return generated;
  }
};

// The means come from a loop in which cache misses overlap, the percentiles from timing each call.
// `open()` gives the calling thread a function that says whether a key is present.
template <typename Open>
void MeasureLookups(benchmark::State& state, Workload& workload, const Open& open, size_t& cursor,
                    bool exact) {
  static std::mutex setup;
  std::unique_lock lock(setup);
  const Probe* const probes = workload.probes().data();
  const auto contains = open();
  size_t at = cursor;
  size_t wrong = 0;
  const auto next = [&] {
    const Probe& probe = probes[at++ % kProbes];
    wrong += contains(probe.key()) != probe.present;
  };
  while (at < workload.warm_up) next();
  const auto iterations = static_cast<size_t>(state.max_iterations);
  const size_t timed_calls = state.threads() == 1 ? std::min(iterations, kTimedCalls) : 0;
  cursor = at + iterations + timed_calls;
  lock.unlock();

  for ([[maybe_unused]] auto iteration : state) next();

  if (timed_calls > 0) {
    Samples samples;
    for (size_t i = 0; i < timed_calls; ++i) samples.Time(next);
    const Latency latency = samples.Summarize();
    state.counters["p50"] = latency.p50;
    state.counters["p99"] = latency.p99;
    state.counters["p99.9"] = latency.p999;
  }
  benchmark::DoNotOptimize(wrong);
  Require(wrong == 0 || !exact, "wrong answers in the workload " + workload.name);
}

template <typename Open>
void RegisterLookups(Workload& workload, std::string_view subject, Open open, bool exact = true) {
  const auto cursor = std::make_shared<size_t>(0);
  auto* row = benchmark::RegisterBenchmark(
      fmt::format("{}/{}", workload.name, subject).c_str(),
      [=, &workload](auto& state) { MeasureLookups(state, workload, open, *cursor, exact); });
  row->UseRealTime()->Repetitions(kRepetitions)->Threads(1);
  if (workload.iterations > 0) {
    row->Iterations(workload.iterations);
  } else {
    row->Threads(2)->MinTime(kMinSeconds);
  }
}

auto LookupIn(Node& node) {
  return [&node](std::string_view key) {
    const Result result = node.Get(key);
    if (!result.ok()) Check(result.status());
    return result->has_value();
  };
}

auto LookupIn(RocksDb& db) {
  return [&db](std::string_view key) { return db.Contains(key); };
}

void RegisterStores(Workload& workload, Subjects& subjects) {
  for (const Role role : kRoles) {
    // These would be misses, which the proxy's own benchmarks measure.
    if (role == Role::kProxy && workload.name == "uniform") continue;
    RegisterLookups(workload, RoleName(role), [&, role] { return LookupIn(subjects.node(role)); });
  }
  RegisterLookups(workload, "rocksdb", [&] { return LookupIn(subjects.rocksdb_as_loaded()); });
  RegisterLookups(workload, "compacted", [&] { return LookupIn(subjects.rocksdb_compacted()); });
  RegisterLookups(workload, "lmdb", [&] { return subjects.lmdb().BeginRead(); });
}

// The floor for an absent key: hash it, and probe the library's filter with nothing around it.
void RegisterBareFilter(Workload& absent, const Synthetic& data) {
  constexpr uint64_t kBitsPerKey = 20;
  const auto kept = std::make_shared<std::unique_ptr<internal::BloomFilter>>();
  const auto open = [data, kept] {
    auto& filter = *kept;
    if (filter == nullptr) {
      filter = Must(internal::BloomFilter::Create(kBitsPerKey * data.keys));
      for (size_t i = 0; i < data.keys; ++i) filter->Add(internal::Hash(data.Key(i)));
    }
    return [&bare = *filter](std::string_view key) { return bare.MayContain(internal::Hash(key)); };
  };
  RegisterLookups(absent, "filter", open, /*exact=*/false);
}

// A row that is timed once, as a whole, and matters for its counters.
void RegisterOnce(const std::string& name,
                  const std::function<void(benchmark::UserCounters&)>& run) {
  benchmark::RegisterBenchmark(name.c_str(),
                               [run](benchmark::State& state) {
                                 for ([[maybe_unused]] auto iteration : state) run(state.counters);
                               })
      ->Iterations(1)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

// Seconds until a reopened node serves a read, and until its filter answers for absent keys.
void Reopen(Subjects& subjects, Role role, const Probe& stored, benchmark::UserCounters& counters) {
  subjects.CloseNodes();
  const Probe absent = Synthetic::Absent(1).front();
  const Stopwatch watch;
  const std::unique_ptr<Node> node = subjects.OpenAlone(role);
  Require(Must(node->Get(stored.key())).has_value(), "a reopened node lost a key");
  counters["first_read_s"] = watch.seconds();
  Require(Eventually(600, [&] { return node->TryGet(absent.key()).has_value(); }),
          "the filter was not built");
  counters["filter_s"] = watch.seconds();
}

void FilterShare(Node& node, Workload& absent, size_t keys, benchmark::UserCounters& counters) {
  constexpr size_t kLookups = 1'000'000;
  const NodeStats before = Must(node.Stats());
  for (size_t i = 0; i < kLookups; ++i) Must(node.Get(absent.probes()[i].key()));
  const NodeStats after = Must(node.Stats());
  counters["percent"] = 100 * Ratio(after.absent_by_filter - before.absent_by_filter, kLookups);
  counters["bits_per_key"] = Ratio(after.filter_bits, keys);
}

// How many of 100,000 values of 300 B a store with default options answers from its hot table.
void HotTableCapacity(benchmark::UserCounters& counters) {
  const Synthetic data = {.keys = 100'000, .value_bytes = 300};
  const ScratchDir dir;
  const auto store = Must(Store::Open({.dir = dir.path()}));
  Load(*store, data);
  for (const Probe& probe : data.Uniform(3 * data.keys, data.keys)) Must(store->Get(probe.key()));
  const uint64_t hits_before = Must(store->Stats()).hot_hits;
  for (size_t i = 0; i < data.keys; ++i) Must(store->Get(data.Key(i)));
  counters["percent"] = 100 * Ratio(Must(store->Stats()).hot_hits - hits_before, data.keys);
}

// Prints medians only, and ends with how many times faster each role is than each peer.
class Reporter : public benchmark::ConsoleReporter {
 public:
  Reporter() : ConsoleReporter(OO_None) {}

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.repetitions > 1 && run.aggregate_name != "median") continue;
      ConsoleReporter::ReportRuns({run});
      has_lookups_ |= run.repetitions > 1;
      const std::string& name = run.run_name.function_name;
      // With two threads this is the time of the run over the lookups of both.
      figures_[name + (run.threads == 1 ? " mean" : " two")] = run.GetAdjustedRealTime();
      if (run.counters.contains("p99")) figures_[name + " p99"] = run.counters.at("p99");
    }
  }

  void Finalize() override {
    if (!has_lookups_) return;
    fmt::print("\n{:<36}{:>9}{:>9}{:>9}\n", "times faster than", "root", "replica", "proxy");
    for (const char* peer : {"rocksdb", "compacted", "lmdb", "filter"}) {
      for (const char* workload : {"absent", "hot", "mix", "uniform"}) {
        Compare(workload, peer, "mean");
      }
      Compare("absent", peer, "p99");
    }
    for (const char* workload : {"absent", "hot"}) {
      PrintRatios(fmt::format("one thread: {}, two threads", workload), [&](std::string_view role) {
        return std::pair(fmt::format("{}/{} mean", workload, role),
                         fmt::format("{}/{} two", workload, role));
      });
    }
  }

 private:
  using Names = std::pair<std::string, std::string>;

  void Compare(std::string_view workload, std::string_view peer, std::string_view figure) {
    PrintRatios(fmt::format("{}: {}, {}", peer, workload, figure), [&](std::string_view role) {
      return Names(fmt::format("{}/{} {}", workload, peer, figure),
                   fmt::format("{}/{} {}", workload, role, figure));
    });
  }

  void PrintRatios(const std::string& label, const std::function<Names(std::string_view)>& names) {
    std::string cells;
    for (const Role role : kRoles) {
      const auto [slow, fast] = names(RoleName(role));
      cells += figures_.contains(slow) && figures_.contains(fast)
                   ? fmt::format("{:>9.2f}", figures_[slow] / figures_[fast])
                   : fmt::format("{:>9}", "-");
    }
    if (cells.find('.') != std::string::npos) fmt::print("{:<36}{}\n", label, cells);
  }

  std::map<std::string, double> figures_;
  bool has_lookups_ = false;
};

void Run(size_t keys, const std::string& kept_dir) {
  Require(keys >= 100, "--keys must be at least 100");
  const Synthetic data = {.keys = keys, .value_bytes = kValueBytes};
  const size_t hot_keys = keys / 100;
  Workload absent = {"absent", [] { return Synthetic::Absent(kProbes); }, 200'000};
  Workload hot = {"hot", [&] { return data.Uniform(kProbes, hot_keys); }, 3 * hot_keys};
  Workload mix = {"mix", [&] { return data.Mix(kProbes, keys); }, 2'000'000, 500'000};
  Workload uniform = {"uniform", [&] { return data.Uniform(kProbes, keys); }, 300'000, 100'000};

  const ScratchDir scratch;
  const std::filesystem::path dir = kept_dir.empty() ? scratch.path().string() : kept_dir;
  Subjects subjects(dir / std::to_string(keys), data, [&] {
    std::vector<Probe> probes = mix.probes();
    probes.insert(probes.end(), hot.probes().begin(), hot.probes().end());
    return PresentKeys(probes);
  });

  for (const Role role : kRoles) {
    RegisterOnce(fmt::format("reopen/{}", RoleName(role)),
                 [&, role](auto& counters) { Reopen(subjects, role, hot.probes()[0], counters); });
  }
  RegisterOnce("hot_table/root", HotTableCapacity);
  for (const Role role : kRoles) {
    RegisterOnce(fmt::format("filter_share/{}", RoleName(role)), [&, role](auto& counters) {
      FilterShare(subjects.node(role), absent, keys, counters);
    });
  }
  RegisterBareFilter(absent, data);
  for (Workload* workload : {&absent, &hot, &mix, &uniform}) RegisterStores(*workload, subjects);

  Reporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
}

}  // namespace
}  // namespace qs::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv, [] {
    std::puts("usage: bench_reads [--keys=COUNT] [--dir=DIR_TO_KEEP_THE_DATA_IN] [OPTION...]");
    benchmark::PrintDefaultHelp();
  });
  qs::bench::Require(absl::ParseCommandLine(argc, argv).size() == 1, "see bench_reads --help");
  qs::bench::Run(absl::GetFlag(FLAGS_keys), absl::GetFlag(FLAGS_dir));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
