#include "bench/attach/restarts.h"

#include <csignal>
#include <deque>
#include <optional>
#include <random>
#include <string>

#include "bench/attach/child.h"
#include "bench/support/deployment.h"
#include "bench/support/served.h"
#include "qs/attached_reader.h"

namespace qs::bench {
namespace {

constexpr int kReaders = 4;
constexpr int kRounds = 3;
// Twice the node's memory, so that many reads need the node.
constexpr Synthetic kData = {.keys = 32'000, .value_bytes = 1000};

// Each write sets both to its own index.
constexpr const char* kCounter = "counter";
constexpr const char* kTwin = "twin";

struct Counts {
  uint64_t reads = 0;
  uint64_t wrong = 0;
  uint64_t failed = 0;
  uint64_t seen = 0;  // The highest counter.
};

// Reads a record, an absent key, the counter or both twins, and says whether the answer is right.
bool ReadOne(const AttachedReader& reader, uint64_t random, uint64_t& seen) {
  const Record record = kData.At(random / 4 % kData.keys);
  if (random % 4 == 0) return reader.Get(record.key) == record.value;
  if (random % 4 == 1) return !reader.Get(record.key + "?");
  std::optional<std::string> counter;
  if (random % 4 == 2) {
    counter = reader.Get(kCounter);
  } else {
    const AttachedReader::Values both = reader.MultiGet({kCounter, kTwin});
    if (both.values[0] != both.values[1] || both.values[0] != std::to_string(both.index)) {
      return false;
    }
    counter = both.values[0];
  }
  if (!counter || std::stoull(*counter) < seen) return false;
  seen = std::stoull(*counter);
  return true;
}

// Reads without a pause, and sends its counts whenever it is asked.
[[noreturn]] void KeepReading(const Line& line, const std::string& address) {
  const AttachedReader reader(address);
  std::mt19937_64 random(getpid());
  for (Counts counts;; ++counts.reads) {
    try {
      counts.wrong += ReadOne(reader, random(), counts.seen) ? 0 : 1;
    } catch (const AttachError&) {
      ++counts.failed;
    }
    if (counts.reads % 64 == 0 && line.HasInput()) {
      line.Receive<char>();
      line.Send(counts);
    }
  }
}

Index WriteCounter(Client& root) {
  const std::string next = std::to_string(Must(root.Stats()).position.index + 1);
  return Must(root.Write(Batch().Put(kCounter, next).Put(kTwin, next)));
}

// The readers' counts, once each has seen `index`.
Counts AwaitCounts(const std::deque<Child>& readers, Index index) {
  Counts sum;
  for (const Child& reader : readers) {
    Counts counts;
    const auto arrived = [&] {
      reader.line().Send('?');
      return (counts = reader.line().Receive<Counts>()).seen >= index;
    };
    Require(Eventually(60, arrived), "a reader never found the new node");
    sum = {sum.reads + counts.reads, sum.wrong + counts.wrong, sum.failed + counts.failed};
  }
  return sum;
}

}  // namespace

void MeasureRestarts(Goals& goals) {
  const ScratchDir scratch;
  const std::string address = "unix:" + (scratch.path() / "attach").string();
  const std::vector<std::string> flags = {"--attach-listen", address, "--memory", "16MiB"};
  std::optional<Served> root(std::in_place, scratch.path(), Role::kRoot, flags);
  Load(root->client(), kData);
  const Index first = WriteCounter(root->client());
  std::deque<Child> readers;
  for (int i = 0; i < kReaders; ++i) {
    readers.emplace_back([&](const Line& line) { KeepReading(line, address); });
  }
  Counts before = AwaitCounts(readers, first);
  for (const int signal : {SIGTERM, SIGKILL}) {
    for (int round = 0; round < kRounds; ++round) {
      for (int i = 0; i < 20; ++i) WriteCounter(root->client());
      root->process().Stop(signal);
      root.emplace(scratch.path(), Role::kRoot, flags);
      AwaitCounts(readers, WriteCounter(root->client()));
    }
    const Counts after = AwaitCounts(readers, first);
    const std::string name = fmt::format("{} {} under {} readers, {} reads", kRounds,
                                         signal == SIGTERM ? "restarts" : "SIGKILLs", kReaders,
                                         Figure(static_cast<double>(after.reads - before.reads)));
    // Wrong reads are counted from the start, so that none goes unreported.
    goals.AtMost(name + ": wrong", 0, {static_cast<double>(after.wrong)});
    goals.AtMost(name + ": failed", 0, {static_cast<double>(after.failed - before.failed)});
    before = after;
  }
}

}  // namespace qs::bench
