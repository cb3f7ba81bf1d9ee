// What the largest writes and reads, and careless hosts, add to a process's memory.
#include <fstream>
#include <functional>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "bench/attach/child.h"
#include "bench/scale/scale.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"
#include "bench/support/table.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

std::string MiB(uint64_t bytes) { return Figure(Ratio(bytes, kMiB)); }

// How far a process's resident size has risen, at its highest, since this was made.
class Growth {
 public:
  explicit Growth(pid_t pid = getpid()) : pid_(pid) {
    // Writing 5 makes the kernel forget the peak so far.
    Require(static_cast<bool>(std::ofstream(fmt::format("/proc/{}/clear_refs", pid)) << 5),
            "cannot reset the peak");
    start_ = Usage::Of(pid).peak_resident_bytes;
  }

  uint64_t bytes() const { return Usage::Of(pid_).peak_resident_bytes - start_; }

 private:
  pid_t pid_;
  uint64_t start_ = 0;
};

// Runs `measure` in a new process, whose heap nothing has used yet. This process must have only one
// thread.
Table::Row InChild(const std::function<Table::Row()>& measure) {
  const Child child([&](const Line& parent) {
    const std::string row = absl::StrJoin(measure(), "\t");
    parent.Send(row.size());
    parent.SendBytes(row.data(), row.size());
  });
  std::string row(child.line().Receive<size_t>(), '\0');
  child.line().ReceiveBytes(row.data(), row.size());
  return absl::StrSplit(row, '\t');
}

void OnThreads(size_t threads, const std::function<void(size_t thread)>& work) {
  std::vector<std::future<void>> running;
  running.reserve(threads);
  for (size_t i = 0; i < threads; ++i) running.push_back(std::async(std::launch::async, work, i));
  for (std::future<void>& thread : running) thread.get();
}

std::unique_ptr<Store> OpenRoot(const ScratchDir& dir, size_t budget_bytes) {
  return Must(
      Store::Open({.dir = dir.path() / "host", .node = {.memory = MemoryBudget(budget_bytes)}}));
}

Batch BatchOf(const Synthetic& data) {
  Batch batch;
  for (size_t i = 0; i < data.keys; ++i) batch.Put(fmt::format("{:010}", i), data.At(i).value);
  return batch;
}

Table::Row OneBatch(const std::string& name, const Synthetic& data, size_t watcher_count) {
  const ScratchDir dir;
  const Batch batch = BatchOf(data);
  std::vector<std::unique_ptr<Watcher>> watchers;
  const auto watch = [&](Reader& reader) {
    for (size_t i = 0; i < watcher_count; ++i) {
      watchers.push_back(Must(reader.Watch({.prefix = "other/"})));
      Must(watchers.back()->Next(absl::Minutes(1)));
    }
  };

  const auto host = Must(Store::Open({.dir = dir.path() / "host"}));
  watch(*host);
  const Growth embedded;
  Must(host->Write(batch));
  Table::Row row = {name, MiB(embedded.bytes())};

  Served root(dir.path(), Role::kRoot, {});
  Served replica(dir.path(), Role::kReplica, {"--upstream", root.address()});
  Served proxy(dir.path(), Role::kProxy, {"--upstream", replica.address()});
  watch(root.client());
  const Growth served[] = {Growth(root.process().pid()), Growth(replica.process().pid()),
                           Growth(proxy.process().pid())};
  Check(proxy.client().WaitFor(Must(root.client().Write(batch)), absl::Minutes(10)));
  for (const Growth& growth : served) row.push_back(MiB(growth.bytes()));
  watchers.clear();
  return row;
}

Table::Row LargeReads(size_t readers) {
  const ScratchDir dir;
  const Synthetic data = {.keys = 2, .value_bytes = 16 * kMiB, .compression = 1};
  const std::string key = data.Key(0);
  const std::vector<std::string> flags = {"--memory", "128MiB"};
  {
    Served root(dir.path(), Role::kRoot, flags);
    Load(root.client(), data);
    AwaitIdle(root.process().pid());
  }
  const ReadOptions patient = {.timeout = absl::Minutes(10)};
  const std::function<bool(Client&)> reads[] = {
      [&](Client& client) { return Must(client.Get(key, patient)).has_value(); },
      [&](Client& client) {
        return Must(client.MultiGet({key, data.Key(1)}, patient)).entries.back().has_value();
      },
      [&](Client& client) {
        return Must(Must(client.Scan({.read = patient}))->Next()).has_value();
      },
      [&](Client& client) {
        return !Must(Must(client.Watch({.prefix = key}))->Next(patient.timeout)).changes.empty();
      }};
  Table::Row row = {std::to_string(readers)};
  for (const auto& read : reads) {
    Served root(dir.path(), Role::kRoot, flags);
    AwaitIdle(root.process().pid());
    const Growth growth(root.process().pid());
    OnThreads(readers, [&](size_t /*thread*/) { Require(read(root.client()), "a wrong answer"); });
    row.push_back(MiB(growth.bytes()));
  }
  return row;
}

// glibc gives each thread a heap of its own, and memory freed in one is of no use to another.
Table::Row ManyThreads(size_t budget_bytes) {
  constexpr size_t kThreads = 8;
  constexpr size_t kBatchKeys = 100;
  const ScratchDir dir;
  const Synthetic data = {.keys = 2 * budget_bytes / 1000, .value_bytes = 1000, .compression = 1};
  const auto root = OpenRoot(dir, budget_bytes);
  const Growth growth;
  OnThreads(kThreads, [&](size_t thread) {
    std::mt19937_64 random(thread);
    for (size_t written = 0; written < data.keys / kThreads; written += kBatchKeys) {
      Batch batch;
      for (size_t i = 0; i < kBatchKeys; ++i) {
        const Record record = data.At(random() % data.keys);
        batch.Put(record.key, record.value);
        Must(root->Get(data.Key(random() % data.keys)));
      }
      Must(root->Write(batch));
    }
  });
  return {"8 threads write twice the budget in values of 1 kB, and read as much", MiB(budget_bytes),
          MiB(growth.bytes()), MiB(DirectoryBytes(dir.path()))};
}

Table::Row LongKeys() {
  constexpr size_t kBudgetBytes = 64 * kMiB;
  const ScratchDir dir;
  const Synthetic keys = {.keys = 200'000, .value_bytes = 4000, .compression = 1};
  const auto root = OpenRoot(dir, kBudgetBytes);
  const Growth growth;
  for (size_t i = 0; i < keys.keys;) {
    Batch batch;
    while (batch.size_bytes() < kMiB && i < keys.keys) batch.Put(keys.At(i++).value, "");
    Must(root->Write(batch));
  }
  AwaitIdle();
  return {"200,000 keys of 4 kB", MiB(kBudgetBytes), MiB(growth.bytes()),
          MiB(DirectoryBytes(dir.path()))};
}

Table::Row Rewrites(bool pause_scans) {
  constexpr size_t kBudgetBytes = 256 * kMiB;
  const ScratchDir dir;
  const auto root =
      Must(Store::Open({.dir = dir.path() / "host",
                        .retention = {.history = absl::Seconds(1), .log_age = absl::Seconds(1)},
                        .node = {.memory = MemoryBudget(kBudgetBytes)}}));
  const Growth growth;
  std::vector<std::unique_ptr<Scanner>> scans;
  for (uint64_t version = 0; version < 30; ++version) {
    Load(*root, {.keys = 20'000, .value_bytes = 1000, .compression = 1, .version = version});
    if (pause_scans) Must(scans.emplace_back(Must(root->Scan()))->Next());
  }
  std::this_thread::sleep_for(std::chrono::seconds(30));
  return {pause_scans ? "the same, with a scan left open after each"
                      : "20 MB rewritten 30 times, with a retention of 1 s; 30 s later",
          MiB(kBudgetBytes), MiB(growth.bytes()), MiB(DirectoryBytes(dir.path()))};
}

}  // namespace

void MeasureMemory() {
  Table batches({"one batch", "embedded root", "served root", "replica", "proxy"});
  const auto add_batch = [&](const std::string& name, const Synthetic& data, size_t watchers) {
    batches.Add(InChild([&] { return OneBatch(name, data, watchers); }));
  };
  add_batch("100,000 keys of 10 B, with empty values", {.keys = 100'000}, 0);
  add_batch("1 million", {.keys = 1'000'000}, 0);
  add_batch("1 million, with 40 watchers of another prefix", {.keys = 1'000'000}, 40);
  add_batch("4 random values of 16 MB", {.keys = 4, .value_bytes = 16'000'000, .compression = 1},
            0);
  batches.Print();

  Table reads({"readers", "`Get`", "`MultiGet` of two", "scan", "watch"});
  for (const size_t readers : {6, 60}) reads.Add(InChild([&] { return LargeReads(readers); }));
  reads.Print();

  Table hosts({"an embedded root", "budget", "memory", "disk"});
  for (const size_t mib : {26, 256}) hosts.Add(InChild([&] { return ManyThreads(mib * kMiB); }));
  hosts.Add(InChild(LongKeys));
  for (const bool pause : {false, true}) hosts.Add(InChild([&] { return Rewrites(pause); }));
  hosts.Print();
}

}  // namespace qs::bench
