// One replica feeding many followers. The parent has a process to itself, so its cost is known.
#include <atomic>
#include <memory>
#include <vector>

#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"

namespace qs::bench {
namespace {

constexpr size_t kFollowers = 100;
// The followers apply and sync every entry on this one machine, which bounds the rate.
constexpr int kEntriesPerSecond = 10;
constexpr size_t kEntryKeys = 20;
constexpr size_t kEntries = 200;

// Returns the parent's seconds of CPU for each second.
double Feed(Store& root, Synthetic data, Served& parent,
            const std::vector<std::unique_ptr<Proxy>>& followers) {
  data.version = root.index();
  const double cpu_before = parent.usage().cpu_seconds;
  const Stopwatch watch;
  Pace pace(kEntriesPerSecond);
  for (size_t entry = 0; entry < kEntries; ++entry, pace.Wait()) {
    Batch batch;
    for (size_t i = 0; i < kEntryKeys; ++i) {
      const Record record = data.At((entry * kEntryKeys + i) % data.keys);
      batch.Put(record.key, record.value);
    }
    Must(root.Write(batch));
  }
  for (const auto& follower : followers) Check(follower->WaitFor(root.index(), absl::Minutes(1)));
  return (parent.usage().cpu_seconds - cpu_before) / watch.seconds();
}

}  // namespace

void MeasureFanOut(Goals& goals) {
  const Synthetic data = {.keys = 10'000, .value_bytes = 290};
  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), data);
  Served parent(dir.path(), Role::kReplica, {"--upstream", nodes.root_address()});

  std::atomic<size_t> complaints = 0;  // A follower that loses its parent logs a warning.
  ProxyOptions options = {.upstreams = {parent.address()}, .security = parent.security()};
  options.node.hot_table_bytes = 0;
  options.node.log = [&](LogLevel level, std::string_view /*line*/) {
    complaints += level >= LogLevel::kWarning ? 1 : 0;
  };
  std::vector<std::unique_ptr<Proxy>> followers;
  const auto add_followers = [&](size_t count) {
    while (followers.size() < count) {
      options.dir = dir.path() / fmt::format("follower {}", followers.size());
      nodes.CatchUp(*followers.emplace_back(Must(Proxy::Open(options))));
    }
  };

  add_followers(1);
  const double cpu_for_one = Feed(nodes.root(), data, parent, followers);
  const uint64_t bytes_for_one = parent.usage().resident_bytes;
  add_followers(kFollowers);
  const uint64_t encoded_before = Must(parent.client().Stats()).entries_encoded;
  const double cpu_for_all = Feed(nodes.root(), data, parent, followers);
  const NodeStats stats = Must(parent.client().Stats());
  Require(stats.children == kFollowers, "the parent has lost followers");
  Require(stats.entries_encoded >= encoded_before + kEntries, "encodings went uncounted");
  const Digest digest = Must(nodes.root().GetDigest());
  for (const auto& follower : followers) {
    Require(Must(follower->GetDigest()) == digest, "a follower differs from the root");
  }

  const double cpu_each = (cpu_for_all - cpu_for_one) / (kFollowers - 1);
  const double bytes_each =
      Ratio(parent.usage().resident_bytes, kFollowers - 1) - Ratio(bytes_for_one, kFollowers - 1);
  Table table({"a parent of 100, for each follower", ""});
  table.Add({"percent of a core, at 10 entries a second", Figure(100 * cpu_each)});
  table.Add({"resident KiB", Figure(bytes_each / 1024)});
  table.Print();
  goals.AtMost("100 followers: times that one was dropped", 0, {static_cast<double>(complaints)});
  goals.AtMost("100 followers: encodings of an entry", 1,
               {Ratio(stats.entries_encoded - encoded_before, kEntries)});
}

}  // namespace qs::bench
