#include "bench/scale/scale.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"
#include "bench/support/table.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

constexpr double kMiB = 1 << 20;
constexpr size_t kLateKeys = 50'000;
constexpr size_t kLateBatchKeys = 1'000;

// Holds all of the available memory but `left_bytes`. Unlike a cgroup it needs no privilege.
std::shared_ptr<void> Ballast(uint64_t left_bytes) {
  Require(KernelFigureBytes("/proc/meminfo", "SwapTotal") == 0,
          "--memory_mib needs swap to be off");
  const uint64_t available = KernelFigureBytes("/proc/meminfo", "MemAvailable");
  Require(available > left_bytes, "the machine has less memory available than --memory_mib");
  const size_t bytes = available - left_bytes;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  Require(memory != MAP_FAILED, "cannot take the memory");  // NOLINT(performance-no-int-to-ptr)
  madvise(memory, bytes, MADV_DONTFORK);
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

// Enough keys at random to fill the block cache, where the data is larger than that.
void ReadAtRandom(Reader& reader, const Synthetic& data) {
  constexpr size_t kReads = 150'000;
  std::mt19937_64 random(0);
  std::vector<std::string> keys(kReads);
  for (std::string& key : keys) key = data.Key(random() % data.keys);
  Fetch(reader, keys);
}

struct Restart {
  double first_read_seconds = 0;
  double filter_seconds = 0;
  double absent_nanoseconds = 0;
};

Restart Reopen(const std::filesystem::path& dir, Role role, const std::string& held_key) {
  const std::vector<Probe> absent = Synthetic::Absent(2'000'000);
  const Stopwatch watch;
  const std::unique_ptr<Node> node = OpenAlone(dir, role);
  Require(Must(node->Get(held_key)).has_value(), "a reopened node lost a key");
  Restart restart = {.first_read_seconds = watch.seconds()};
  Require(Eventually(3600, [&] { return Must(node->Stats()).filter_bits > 0; }),
          "the filter was not built");
  restart.filter_seconds = watch.seconds();
  const Stopwatch lookups;
  for (const Probe& probe : absent) Require(!Must(node->Get(probe.key())), "a wrong answer");
  restart.absent_nanoseconds = Ratio(lookups.nanoseconds(), absent.size());
  return restart;
}

}  // namespace

void MeasureScale(size_t keys, uint64_t machine_bytes) {
  const Synthetic data = {.keys = keys, .value_bytes = 32, .compression = 1};
  Require(machine_bytes < keys * (kKeyBytes + data.value_bytes), "--memory_mib holds all the data");
  const ScratchDir dir;
  const std::shared_ptr<void> ballast = machine_bytes != 0 ? Ballast(machine_bytes) : nullptr;
  const std::string held_key = data.Key(0);

  std::optional<Served> nodes[std::size(kRoles)];
  std::vector<Table::Row> rows;
  for (size_t i = 0; i < std::size(kRoles); ++i) {
    std::vector<std::string> flags = {"--memory", "512MiB"};
    if (i > 0) flags.insert(flags.end(), {"--upstream", nodes[i - 1]->address()});
    if (kRoles[i] == Role::kProxy) flags.insert(flags.end(), {"--cache-window", "0s"});
    const Stopwatch watch;
    Served& node = nodes[i].emplace(dir.path(), kRoles[i], flags);
    const double seconds = i == 0 ? Load(node.client(), data) : watch.seconds();
    AwaitIdle(node.process().pid());
    rows.push_back({fmt::format("{} million, {}", Ratio(keys, 1e6), RoleName(kRoles[i])),
                    Figure(seconds),
                    Figure(Ratio(DirectoryBytes(dir.path() / RoleName(kRoles[i])), kMiB))});
  }
  for (std::optional<Served>& node : nodes) {
    ReadAtRandom(node->client(), data);
    Must(node->client().Get(held_key));
    AwaitIdle(node->process().pid());
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    const Usage usage = nodes[i]->usage();
    rows[i].push_back(Figure(Ratio(usage.resident_bytes, kMiB)));
    rows[i].push_back(Figure(Ratio(usage.peak_resident_bytes, kMiB)));
  }
  // The crash follows writes that no saved filter has, and that no flush has taken from the log.
  Synthetic news = data;
  news.version = 1;
  for (size_t first = 1; first + kLateBatchKeys < std::min(keys, kLateKeys);
       first += kLateBatchKeys) {
    Batch batch;
    for (size_t i = first; i < first + kLateBatchKeys; ++i)
      batch.Put(news.Key(i), news.At(i).value);
    Check(nodes[2]->client().WaitFor(Must(nodes[0]->client().Write(batch)), absl::Minutes(10)));
  }
  for (std::optional<Served>& node : nodes) node.reset();

  Table table({"keys, role", "load or bootstrap, s", "disk, MiB", "resident, MiB", "its peak",
               "after a crash: first read, s", "filter, s", "then an absent key, ns",
               "after a close: filter, s"});
  for (size_t i = 0; i < rows.size(); ++i) {
    const Restart crashed = Reopen(dir.path(), kRoles[i], held_key);
    const Restart closed = Reopen(dir.path(), kRoles[i], held_key);
    rows[i].insert(rows[i].end(),
                   {Figure(crashed.first_read_seconds), Figure(crashed.filter_seconds),
                    Figure(crashed.absent_nanoseconds), Figure(closed.filter_seconds)});
    table.Add(rows[i]);
  }
  table.Print();
}

}  // namespace qs::bench
