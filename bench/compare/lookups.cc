// The public Get of Store, Replica and Proxy beside RocksDB, LMDB, Redis and a bare filter probe.
// Google Benchmark names a row WORKLOAD/SUBJECT.
#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bench/compare/chart.h"
#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "benchmark/benchmark.h"
#include "lib/memory/bloom.h"
#include "lib/util/inline_hash.h"

namespace qs::bench {
namespace {

constexpr size_t kProbes = size_t{1} << 23;  // 256 MiB, far more than a CPU caches.
constexpr size_t kTimedCalls = 200'000;
constexpr int kRepetitions = 5;
constexpr double kMinSeconds = 0.2;
// As a peer: RocksDB as loaded for the root, and compacted for the roles that are.
constexpr const char* kAlike = "alike";

struct Workload {
  std::string name;
  std::string title;
  std::vector<Probe> probes;
  std::vector<Probe> warm_up;
  // Set where caches go on warming, so that every subject gets the same probes, none of them twice.
  // Such a workload is not run again with two threads, which would find it easier.
  benchmark::IterationCount iterations = 0;
};

std::vector<Workload> Workloads(const Synthetic& data) {
  const size_t hot_keys = data.keys / 100;
  std::vector<Probe> popular = data.Mix(2 * data.keys, data.keys, /*stream=*/2);
  std::erase_if(popular, [](const Probe& probe) { return !probe.present; });
  std::vector<Probe> uniform = data.Uniform(kProbes, data.keys);
  // Enough to fill every cache, since memory that is touched for the first time is slow.
  const auto end = static_cast<ptrdiff_t>(std::clamp<size_t>(data.keys, 900'000, 1'400'000));
  std::vector<Probe> others(uniform.begin() + 500'000, uniform.begin() + end);
  // In this order, no key of "uniform" has been read before, given a million keys.
  return {
      {"absent", "An absent key", Synthetic::Absent(kProbes), Synthetic::Absent(200'000)},
      {"uniform", "Any present key", std::move(uniform), std::move(others), 50'000},
      {"hot", "The hottest 1% of keys", data.Uniform(kProbes, hot_keys),
       data.Uniform(3 * hot_keys, hot_keys)},
      {"mix", "Ten absent keys to one present", data.Mix(kProbes, data.keys), popular, 500'000}};
}

// The means come from a loop in which cache misses overlap, the percentiles from timing each call.
// `open()` gives the calling thread a function that says whether a key is present.
template <typename Open>
void MeasureLookups(benchmark::State& state, const Workload& workload, const Open& open,
                    size_t& cursor, bool exact) {
  static std::mutex setup;
  std::unique_lock lock(setup);
  const Probe* const probes = workload.probes.data();
  const auto contains = open();
  size_t at = cursor;
  size_t wrong = 0;
  const auto next = [&] {
    const Probe& probe = probes[at++ % kProbes];
    wrong += contains(probe.key()) != probe.present;
  };
  for (size_t i = 0; at == 0 && i < workload.warm_up.size(); ++i) {
    contains(workload.warm_up[i].key());
  }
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
void RegisterLookups(const Workload& workload, std::string_view subject, Open open,
                     bool exact = true) {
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

void RegisterStores(const Workload& workload, Subjects& subjects) {
  for (const Role role : kRoles) {
    // These would be misses, which the proxy's own benchmarks measure.
    if (role == Role::kProxy && workload.name == "uniform") continue;
    RegisterLookups(workload, RoleName(role), [&, role] { return LookupIn(subjects.node(role)); });
  }
  RegisterLookups(workload, "rocksdb", [&] { return LookupIn(subjects.rocksdb_as_loaded()); });
  RegisterLookups(workload, "compacted", [&] { return LookupIn(subjects.rocksdb_compacted()); });
  RegisterLookups(workload, "rows", [&] { return LookupIn(subjects.rocksdb_with_rows()); });
  RegisterLookups(workload, "lmdb", [&] { return subjects.lmdb().BeginRead(); });
}

// The floor for an absent key: the hash and one probe of the library's filter, inlined in the loop.
void RegisterBareFilter(const Workload& absent, const Synthetic& data) {
  constexpr uint64_t kBitsPerKey = 20;
  const auto kept = std::make_shared<std::unique_ptr<internal::BloomFilter>>();
  const auto open = [data, kept] {
    auto& filter = *kept;
    if (filter == nullptr) {
      filter = Must(internal::BloomFilter::Create(kBitsPerKey * data.keys));
      for (size_t i = 0; i < data.keys; ++i) filter->Add(internal::Hash(data.Key(i)));
    }
    return [&bare = *filter](std::string_view key) {
      size_t size = key.size();
      benchmark::DoNotOptimize(size);  // No filter is compiled for one length of key.
      return bare.MayContain(internal::InlineHash({key.data(), size}));
    };
  };
  RegisterLookups(absent, "filter", open, /*exact=*/false);
}

// Keeps the median of each row's repetitions, by "WORKLOAD/SUBJECT FIGURE".
class Medians : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.aggregate_name != "median") continue;
      const std::string& name = run.run_name.function_name;
      // With two threads this is the time of the run over the lookups of both.
      figures_[name + (run.threads == 1 ? " mean" : " two")] = run.GetAdjustedRealTime();
      for (const auto& [figure, value] : run.counters)
        figures_[fmt::format("{} {}", name, figure)] = value;
    }
  }

  std::optional<double> Of(std::string_view workload, std::string_view subject,
                           std::string_view figure) const {
    const auto found = figures_.find(fmt::format("{}/{} {}", workload, subject, figure));
    return found == figures_.end() ? std::nullopt : std::optional(found->second);
  }

  // For each role: a figure of `peer`, or the role's own mean if that is empty, over the role's.
  std::vector<double> Speedups(std::string_view workload, std::string_view peer,
                               std::string_view figure = "mean") const {
    std::vector<double> ratios;
    for (const Role role : kRoles) {
      const std::optional<double> own = Of(workload, RoleName(role), figure);
      const std::string_view alike = role == Role::kRoot ? "rocksdb" : "compacted";
      const std::optional<double> other = peer.empty()
                                              ? Of(workload, RoleName(role), "mean")
                                              : Of(workload, peer == kAlike ? alike : peer, figure);
      if (own && other) ratios.push_back(*other / *own);
    }
    return ratios;
  }

 private:
  std::map<std::string, double> figures_;
};

constexpr std::pair<std::string_view, const char*> kSubjects[] = {
    {"root", "qs root"},
    {"replica", "qs replica"},
    {"proxy", "qs proxy"},
    {"rocksdb", "RocksDB as loaded"},
    {"compacted", "RocksDB compacted"},
    {"rows", "RocksDB, row cache"},
    {"lmdb", "LMDB"},
    {"redis", "Redis"},
    {"filter", "bare filter"}};

void PrintFigures(const Medians& medians) {
  constexpr std::pair<const char*, const char*> kColumns[] = {
      {"absent", "mean"},  {"absent", "p50"}, {"absent", "p99"}, {"absent", "p99.9"},
      {"hot", "mean"},     {"hot", "p99"},    {"mix", "mean"},   {"mix", "p99"},
      {"uniform", "mean"}, {"uniform", "p99"}};
  Table::Row header = {"ns"};
  for (const auto& [workload, figure] : kColumns) {
    header.push_back(figure == std::string_view("mean") ? fmt::format("{}: mean", workload)
                                                        : figure);
  }
  Table table(header);
  for (const auto& [subject, label] : kSubjects) {
    Table::Row row = {label};
    for (const auto& [workload, figure] : kColumns) {
      const std::optional<double> value = medians.Of(workload, subject, figure);
      row.push_back(value ? Figure(*value) : "");
    }
    table.Add(row);
  }
  table.Print();
}

void AddGoals(const Medians& medians, Goals& goals) {
  const auto inverse = [](std::vector<double> ratios) {
    for (double& ratio : ratios) ratio = 1 / ratio;
    return ratios;
  };
  const auto faster = [&](const char* workload, const char* peer, const char* name, double goal) {
    goals.AtLeast(fmt::format("{}: times faster than {}", workload, name), goal,
                  medians.Speedups(workload, peer));
  };
  faster("absent", "rocksdb", "RocksDB as loaded", 15);
  faster("absent", "compacted", "RocksDB compacted", 12);
  faster("absent", "lmdb", "LMDB", 10);
  goals.AtLeast("absent, p99: times faster than RocksDB compacted", 5,
                medians.Speedups("absent", "compacted", "p99"));
  goals.AtMost("absent: time over a bare filter's", 1.5,
               inverse(medians.Speedups("absent", "filter")));
  faster("hot", "lmdb", "LMDB", 3);
  for (const auto& [workload, goal] : {std::pair("hot", 10), {"mix", 4}}) {
    faster(workload, kAlike, "RocksDB", goal);
    faster(workload, "rows", "RocksDB with a row cache", goal);
  }
  faster("mix", "redis", "Redis", 100);
  goals.AtMost("uniform: time over RocksDB's", 1.15, inverse(medians.Speedups("uniform", kAlike)));
  for (const char* workload : {"absent", "hot"}) {
    goals.AtLeast(fmt::format("{}: two threads' throughput over one's", workload), 1.85,
                  medians.Speedups(workload, "", "two"));
  }
}

void AddFilterGoal(Subjects& subjects, const Workload& absent, Goals& goals) {
  constexpr size_t kLookups = 1'000'000;
  std::vector<double> leaks;
  for (const Role role : kRoles) {
    Node& node = subjects.node(role);
    const uint64_t before = Must(node.Stats()).absent_by_filter;
    for (size_t i = 0; i < kLookups; ++i) Must(node.Get(absent.probes[i].key()));
    leaks.push_back(100 - 100 * Ratio(Must(node.Stats()).absent_by_filter - before, kLookups));
  }
  goals.AtMost("absent: percent that pass the filter", 0.5, leaks);
}

void AddHotTableGoal(Goals& goals) {
  const Synthetic data = {.keys = 100'000, .value_bytes = 300};
  const ScratchDir dir;
  const auto store = Must(Store::Open({.dir = dir.path()}));
  Load(*store, data);
  for (const Probe& probe : data.Uniform(3 * data.keys, data.keys)) Must(store->Get(probe.key()));
  const uint64_t hits_before = Must(store->Stats()).hot_hits;
  for (size_t i = 0; i < data.keys; ++i) Must(store->Get(data.Key(i)));
  goals.AtMost("percent of 100,000 values of 300 B that the default hot table lacks", 0.1,
               {100 - 100 * Ratio(Must(store->Stats()).hot_hits - hits_before, data.keys)});
}

void Draw(const Medians& medians, const std::vector<Workload>& workloads, size_t keys,
          const std::string& file) {
  std::vector<Bar> bars;
  for (const Workload& workload : workloads) {
    for (const auto& [subject, label] : kSubjects) {
      const std::optional<double> mean = medians.Of(workload.name, subject, "mean");
      if (mean)
        bars.push_back({workload.title, label, *mean, std::string(label).starts_with("qs")});
    }
  }
  DrawChart(fmt::format("Mean nanoseconds of a lookup among {} keys, on a logarithmic scale",
                        Figure(static_cast<double>(keys))),
            bars, file);
}

}  // namespace

void CompareLookups(Subjects& subjects, Goals& goals, const std::string& chart_file) {
  const std::vector<Workload> workloads = Workloads(subjects.data());
  const Workload& absent = workloads[0];
  const Workload& hot = workloads[2];
  const Workload& mix = workloads[3];
  subjects.GiveProxy({hot.probes, mix.probes, mix.warm_up});

  // The repetitions of one run are shuffled, so workloads that must follow each other run apart.
  Medians medians;
  const auto run = [&] {
    benchmark::RunSpecifiedBenchmarks(&medians);
    benchmark::ClearRegisteredBenchmarks();
  };
  RegisterBareFilter(absent, subjects.data());
  for (const Workload& workload : workloads) {
    RegisterStores(workload, subjects);
    run();
  }
  const Workload brief_mix = {mix.name, mix.title, mix.probes, {}, 10'000};
  RegisterLookups(brief_mix, "redis", [&] {
    return [&redis = subjects.redis()](std::string_view key) { return redis.Contains(key); };
  });
  run();

  PrintFigures(medians);
  AddGoals(medians, goals);
  AddFilterGoal(subjects, absent, goals);
  AddHotTableGoal(goals);
  if (!chart_file.empty()) Draw(medians, workloads, subjects.data().keys, chart_file);
}

}  // namespace qs::bench
