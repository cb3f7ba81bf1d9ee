#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "bench/attach/attach.h"
#include "bench/compare/compare.h"
#include "bench/fronts/fronts.h"
#include "bench/host/host.h"
#include "bench/proxy/proxy.h"
#include "bench/reads/reads.h"
#include "bench/scale/commands.h"
#include "bench/scale/scale.h"
#include "bench/support/measure.h"
#include "benchmark/benchmark.h"

ABSL_FLAG(uint32_t, keys, 10'000'000, "");
ABSL_FLAG(std::string, dir, "", "");
ABSL_FLAG(std::string, rows, "", "");
ABSL_FLAG(std::string, chart, "", "");
ABSL_FLAG(uint32_t, memory_mib, 0, "");
ABSL_FLAG(double, minutes, 20, "");

namespace qs::bench {
namespace {

constexpr char kUsage[] = R"(usage: qs_bench COMMAND [ARGUMENT...]

Beside RocksDB, LMDB, Redis and etcd:
  reads [RECORDS]       every read call of a replica and a proxy, beside LMDB and RocksDB
      --keys=N            without a file; 10 million by default
      --dir=DIR           keep the loaded data there
      --rows=REGEX        only some rows
  attach                readers in other processes, beside the node's own calls, LMDB and Redis
      --keys=N, --dir=DIR as for reads, whose data it reuses
      --rows=REGEX        only some of: C, LMDB, workers, Python, small pages, disk, restarts
  compare [PART...]     every part, or some of: loads lookups propagation writes fan-out
                          served-reads idle-calls
      --keys=N            10 million by default
      --dir=DIR           keep the loaded data there; "loads" loads it anew
      --chart=FILE        draw the lookups as SVG
      --benchmark_filter=REGEX  only some lookups, which are named WORKLOAD/SUBJECT

The Redis protocol and HTTP:
  resp [KEYS]           GET at depths 1 and 64 beside Redis; 1 million keys by default
  http [REQUESTS]       server CPU for a hot key beside nginx; 300,000 requests a round by default
  routes [KEYS]         each HTTP route, with 100,000 keys by default and with ten times as many

Size and time:
  scale                 load, bootstrap, memory and restarts
      --keys=N
      --memory_mib=N      leave the whole machine only this much memory
  soak                  churn and eviction
      --minutes=N         20 by default
  memory                the largest batches and reads, many threads, long keys and open scans
  deletes               scans around 100,000 deleted keys, and around ten times as many
  commands [KEYS]       each command of qs on 30,000 keys, and on ten times as many

In a host:
  live                  Live::Get, on one thread and on two
  idle                  the threads and wake-ups of an idle proxy

The proxy:
  read-back RECORDS     read every key back, byte for byte, through a new proxy
  hit-ratio TRACE       the eviction policy beside exact LRU, with 1%, 5% and 20% cached
  real-hit-ratio TRACE  a real proxy beside the simulated policy, with 5% cached
  disk [RECORDS]        a proxy's directory beside a replica's, with 1% cached
  limits                the disk that values take under a stream of misses
  compression RECORDS   large text values on disk and on the wire
  tail                  a proxy's latency beside a replica's, also while it evicts
  miss                  one miss beside an empty gRPC call
  relays TRACE [N]      eight proxies with three relays and without, on the first N requests

RECORDS is JSON Lines: {"key": ..., "value": ...} or {"key": ..., "value_base64": ...}.
TRACE has one requested key a line. Either may be compressed, as NAME.zst.
Data that is not kept goes under $TMPDIR. qs, etcd, redis-server and nginx must be on the PATH.
)";

// Returns false if a part is unknown.
bool Compare(const std::vector<std::string>& wanted) {
  const ScratchDir scratch;
  const std::string kept = absl::GetFlag(FLAGS_dir);
  const size_t keys = absl::GetFlag(FLAGS_keys);
  Subjects subjects(
      (kept.empty() ? scratch.path() : std::filesystem::path(kept)) / fmt::format("{}-keys", keys),
      keys);
  Goals goals;
  const std::vector<std::pair<std::string, std::function<void()>>> parts = {
      {"loads", [&] { CompareLoads(subjects, goals); }},
      {"lookups", [&] { CompareLookups(subjects, goals, absl::GetFlag(FLAGS_chart)); }},
      {"propagation", [&] { ComparePropagation(subjects, goals); }},
      {"writes", [&] { CompareWrites(subjects, goals); }},
      {"served-reads", [&] { CompareServedReads(goals); }},
      {"idle-calls", [&] { MeasureIdleCalls(goals); }},
      {"fan-out", [&] { MeasureFanOut(goals); }}};
  for (const std::string& name : wanted) {
    if (std::ranges::none_of(parts, [&](const auto& part) { return part.first == name; })) {
      return false;
    }
  }
  for (const auto& [name, run] : parts) {
    if (wanted.empty() || std::ranges::count(wanted, name) > 0) run();
  }
  goals.Print();
  return true;
}

// Returns false if `arguments` name no benchmark.
bool Run(const std::vector<std::string>& arguments) {
  const Synthetic generated = {.keys = 1'000'000, .value_bytes = 500};
  const auto is = [&](const char* command, size_t files) {
    return arguments.size() == 1 + files && arguments[0] == command;
  };
  const auto size_or = [&](size_t usual) -> size_t {
    return arguments.size() > 1 ? std::stoull(arguments[1]) : usual;
  };
  if (!arguments.empty() && arguments[0] == "compare") {
    return Compare({arguments.begin() + 1, arguments.end()});
  }
  if (is("reads", 0) || is("reads", 1) || is("attach", 0)) {
    const ScratchDir scratch;
    const std::string kept = absl::GetFlag(FLAGS_dir);
    const auto compare = arguments[0] == "reads" ? CompareReads : CompareAttached;
    compare(arguments.size() > 1 ? DataSet::Read(arguments[1])
                                 : DataSet::Generate(absl::GetFlag(FLAGS_keys)),
            kept.empty() ? scratch.path() : std::filesystem::path(kept), absl::GetFlag(FLAGS_rows));
  } else if (is("resp", 0) || is("resp", 1)) {
    CompareResp(size_or(1'000'000));
  } else if (is("http", 0) || is("http", 1)) {
    CompareHttp(size_or(300'000));
  } else if (is("routes", 0) || is("routes", 1)) {
    TimeRoutes(size_or(100'000));
  } else if (is("scale", 0)) {
    MeasureScale(absl::GetFlag(FLAGS_keys), uint64_t{absl::GetFlag(FLAGS_memory_mib)} << 20);
  } else if (is("soak", 0)) {
    Soak(absl::GetFlag(FLAGS_minutes));
  } else if (is("memory", 0)) {
    MeasureMemory();
  } else if (is("deletes", 0)) {
    MeasureDeletes();
  } else if (is("live", 0)) {
    MeasureLive();
  } else if (is("idle", 0)) {
    MeasureIdleProxy();
  } else if (is("commands", 0) || is("commands", 1)) {
    TimeCommands(arguments.size() > 1 ? std::stoull(arguments[1]) : 30'000);
  } else if (is("read-back", 1)) {
    ReadBack(arguments[1]);
  } else if (is("hit-ratio", 1)) {
    HitRatios(arguments[1]);
  } else if (is("real-hit-ratio", 1)) {
    RealHitRatio(arguments[1], 0.05);
  } else if (is("disk", 1)) {
    DiskUse(arguments[1]);
  } else if (is("disk", 0)) {
    DiskUse(generated);
  } else if (is("limits", 0)) {
    Limits();
  } else if (is("compression", 1)) {
    Compression(arguments[1]);
  } else if (is("tail", 0)) {
    TailLatency(generated);
  } else if (is("miss", 0)) {
    MissLatency();
  } else if (is("relays", 1) || is("relays", 2)) {
    RelayTiers(arguments[1], arguments.size() > 2 ? std::stoull(arguments[2]) : 0);
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace qs::bench

int main(int argc, char** argv) try {
  // A shared machine's speed drifts, and would favour whichever subject ran at the right time.
  std::string interleave = "--benchmark_enable_random_interleaving=true";
  std::vector<char*> flags(argv, argv + argc);
  flags.insert(flags.begin() + 1, interleave.data());
  flags.push_back(nullptr);
  ++argc;
  benchmark::Initialize(&argc, flags.data(), [] { std::fputs(qs::bench::kUsage, stdout); });
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, flags.data());
  qs::bench::Require(absl::GetFlag(FLAGS_keys) > 0 && absl::GetFlag(FLAGS_minutes) > 0,
                     "--keys and --minutes must be positive");
  if (qs::bench::Run({arguments.begin() + 1, arguments.end()})) return 0;
  std::fputs(qs::bench::kUsage, stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
