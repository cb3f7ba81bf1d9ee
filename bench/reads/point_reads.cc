// The reads of one key or a few. LMDB copies each value into a buffer that it reuses.
#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "bench/reads/rows.h"
#include "benchmark/benchmark.h"

namespace qs::bench {
namespace {

constexpr RaceRules kP99 = {.statistic = Statistic::kP99, .count = 50'000};

template <typename Read>
auto Each(const Keys& keys, std::optional<bool> present, Read read) {
  return Loop([&keys, present, read](size_t i) mutable {
    const bool found = read(keys[i]);
    Expect(found == present.value_or(found));
  });
}

// `present` is none for keys of both kinds.
Runner InLmdb(Arena& arena, const Keys& keys, std::optional<bool> present) {
  return Each(keys, present,
              [read = arena.lmdb().BeginRead(), value = std::string()](
                  std::string_view key) mutable { return read.Copy(key, value); });
}

auto ByGet(const Keys& keys, std::optional<bool> present, ReadOptions options = {}) {
  return [&keys, present, options](Node& node) {
    return Each(keys, present,
                [&node, options](std::string_view key) { return Found(node.Get(key, options)); });
  };
}

auto ByGetInto(const Keys& keys, std::optional<bool> present) {
  return [&keys, present](Node& node) {
    return Each(keys, present, [&node, value = std::string()](std::string_view key) mutable {
      return Found(node.GetInto(key, value));
    });
  };
}

auto ByTryGet(const Keys& keys, bool present) {
  return [&keys, present](Node& node) {
    return Each(keys, present, [&node, present](std::string_view key) {
      const std::optional<Result> answer = node.TryGet(key);
      if (answer) return Found(*answer);
      Expect(!present);  // Only an absent key that passes the filter needs the disk.
      return Found(node.Get(key));
    });
  };
}

auto BySnapshot(const Keys& keys, bool present) {
  return [&keys, present](Node& node) {
    return Each(keys, present,
                [snapshot = std::shared_ptr(Must(node.GetSnapshot()))](std::string_view key) {
                  return Found(snapshot->Get(key));
                });
  };
}

void TimePresent(Arena& arena, const Keys& any) {
  const auto goal = [&](double large, double small) { return arena.large() ? large : small; };
  const auto lmdb = [&] { return InLmdb(arena, any, true); };
  arena.Time({"any present key: `Get`", goal(3, 2.5)}, ByGet(any, true), lmdb());
  arena.Time({"any present key: `GetInto`", goal(4, 3)}, ByGetInto(any, true), lmdb());
  arena.Time({"any present key: p99 of `Get`", goal(3, 2), "LMDB", kP99}, ByGet(any, true), lmdb());
  arena.Time({"any present key: `TryGet`"}, ByTryGet(any, true), lmdb());
  arena.Time(
      {"any present key: `GetStored`"},
      [&](Node& node) {
        return Each(any, true,
                    [&node](std::string_view key) { return Found(node.GetStored(key)); });
      },
      lmdb());
  arena.Time(
      {"any present key: `GetAsync`"},
      [&](Node& node) {
        return Each(any, true, [&node](std::string_view key) {
          std::atomic<int> found = -1;
          node.GetAsync(key, {},
                        [&found](const Result& result) { found = result.ok() && *result ? 1 : 0; });
          while (found < 0) std::this_thread::yield();
          return found == 1;
        });
      },
      lmdb());
}

void TimeAbsent(Arena& arena) {
  const Keys absent(DataSet::kStreamKeys, arena.data().absent);
  const auto lmdb = [&] { return InLmdb(arena, absent, false); };
  arena.Time({"absent: `Get`", 25}, ByGet(absent, false), lmdb());
  arena.Time({"absent: `GetInto`"}, ByGetInto(absent, false), lmdb());
  arena.Time({"absent: `TryGet`", 20}, ByTryGet(absent, false), lmdb());
  arena.Time({"absent: with `max_age`", 15}, ByGet(absent, false, {.max_age = absl::Minutes(1)}),
             lmdb());
  arena.Time({"absent: through a snapshot", 12}, BySnapshot(absent, false), lmdb());
}

void TimeHot(Arena& arena, const Keys& hot) {
  const auto lmdb = [&] { return InLmdb(arena, hot, true); };
  arena.Time({"hot: `Get`"}, ByGet(hot, true), lmdb());
  arena.Time({"hot: through a snapshot", 4}, BySnapshot(hot, true), lmdb());
  // A proxy keeps no history.
  const auto on_replica = [](auto make) {
    return
        [make](Node& node) { return node.position().role == Role::kProxy ? Runner() : make(node); };
  };
  arena.Time({"hot: `GetAt`", 4}, on_replica([&](Node& node) {
               return Each(hot, true, [&node, index = node.index()](std::string_view key) {
                 return Found(node.GetAt(key, index));
               });
             }),
             lmdb());
  arena.Time({"hot: `History`"}, on_replica([&](Node& node) {
               return Each(hot, true, [&node](std::string_view key) {
                 return !Must(node.History(key, 1)).versions.empty();
               });
             }),
             nullptr);

  const Keys large(DataSet::kLargeValues, [](size_t i) { return DataSet::Large(i).key; });
  arena.Time({"a hot value of 32 KiB: `Get`", 0.8}, ByGet(large, true), InLmdb(arena, large, true));
  arena.Time({"a hot value of 32 KiB: `GetInto`", 0.8}, ByGetInto(large, true),
             InLmdb(arena, large, true));
}

// Reads each key of a group or, if `first_only`, up to the first that exists.
Runner GroupsInLmdb(Arena& arena, const Keys& keys, size_t size, bool first_only) {
  return Loop([&keys, size, first_only, read = arena.lmdb().BeginRead(),
               values = std::vector<std::string>(size)](size_t i) mutable {
    size_t found = 0;
    for (const std::string_view key : keys.Group(i, size)) {
      if (read.Copy(key, values[found]) && (++found, first_only)) break;
    }
    Expect(found == (first_only ? 1 : size));
  });
}

void TimeGroups(Arena& arena, const Keys& any, const Keys& hot) {
  for (const size_t size : {2, 16, 1000}) {
    const double goal = size != 16 ? 0 : arena.large() ? 10 : 7;
    arena.Time(
        {fmt::format("`MultiGetInto`, {} present keys", size), goal},
        [&](Node& node) {
          return Loop([&any, &node, size, out = Entries()](size_t i) mutable {
            Check(node.MultiGetInto(any.Group(i, size), out));
            Expect(out.entries.size() == size && out.entries.back().has_value());
          });
        },
        GroupsInLmdb(arena, any, size, false));
  }

  for (const size_t size : {2, 100}) {
    std::vector<std::vector<std::string>> groups(200'000 / size);
    for (size_t i = 0; i < groups.size(); ++i)
      groups[i].assign(hot.Group(i, size).begin(), hot.Group(i, size).end());
    const auto through = [&groups](auto reader) {
      return Loop([&groups, reader](size_t i) {
        Expect(Must(reader->MultiGet(groups[i % groups.size()])).entries.back().has_value());
      });
    };
    arena.Time(
        {fmt::format("`MultiGet`, {} hot keys", size), size == 100 ? 6.0 : 0},
        [&](Node& node) { return through(&node); }, GroupsInLmdb(arena, hot, size, false));
    arena.Time(
        {fmt::format("`MultiGet`, {} hot keys, through a snapshot", size)},
        [&](Node& node) { return through(std::shared_ptr(Must(node.GetSnapshot()))); },
        GroupsInLmdb(arena, hot, size, false));
  }
}

struct Candidates {
  const char* name;
  size_t size;
  bool neighbours;  // They lie together in key order, as the prefixes of an address do.
  bool last;        // The one that is present comes last, not anywhere.
};

void TimeFirstOf(Arena& arena, const Keys& any, const Candidates& shape) {
  const std::string name = fmt::format("`GetFirst` of {} {}, {} present", shape.size, shape.name,
                                       shape.last ? "the last" : "any one");
  if (!arena.Wants(name)) return;
  const size_t size = shape.size;
  std::vector<uint8_t> places(DataSet::kStreamKeys / size + 1);
  std::mt19937 random(1);
  for (uint8_t& place : places) place = shape.last ? size - 1 : random() % size;
  const Keys keys(DataSet::kStreamKeys, [&](size_t i) {
    const std::string_view present = any[i / size];
    if (i % size == places[i / size]) return std::string(present);
    return shape.neighbours ? fmt::format("{}\x01{}", present, i % size) : arena.data().absent(i);
  });
  arena.Time(
      {name, 15},
      [&](Node& node) {
        return Loop([&keys, &node, &places, size, value = std::string()](size_t i) mutable {
          const absl::StatusOr<std::optional<Match>> match =
              node.GetFirst(keys.Group(i, size), value);
          Expect(Found(match) && (*match)->position == places[i % (keys.size() / size)]);
        });
      },
      GroupsInLmdb(arena, keys, size, true));
}

// Overwrites keys in a random order, in batches of `batch_keys`, for as long as `go_on` says.
void Overwrite(Arena& arena, size_t batch_keys, uint64_t version,
               const std::function<bool(size_t written)>& go_on) {
  const DataSet& data = arena.data();
  const std::vector<uint32_t> order = Shuffled(data.size, version);
  for (size_t written = 0; go_on(written);) {
    Batch batch;
    for (size_t i = 0; i < batch_keys; ++i, ++written) {
      Record record = data.at(order[written % data.size]);
      // The same bytes again would be no write at all.
      const std::string stamp = std::to_string(version + written);
      std::copy_n(stamp.rbegin(), std::min(stamp.size(), record.value.size()),
                  record.value.begin());
      batch.Put(record.key, record.value);
    }
    Must(arena.deployment().root().Write(batch));
  }
}

}  // namespace

void TimePointReads(Arena& arena, Goals& goals) {
  const DataSet& data = arena.data();
  const Keys any = PresentKeys(data, data.size);
  const Keys hot = PresentKeys(data, std::max<size_t>(data.size / 100, 1));
  // A proxy's record of reads takes its pages when they are first touched. A race that met those
  // page faults would take the proxy for slow, and time nothing else.
  constexpr size_t kReadsThatTouchEveryPage = 4096;
  for (const std::unique_ptr<Node>& node : arena.nodes())
    ByGet(any, true) (*node)(0, kReadsThatTouchEveryPage);
  TimePresent(arena, any);
  TimeAbsent(arena);
  TimeHot(arena, hot);
  TimeGroups(arena, any, hot);
  for (const bool last : {false, true}) {
    TimeFirstOf(arena, any, {"names", 5, /*neighbours=*/false, last});
    TimeFirstOf(arena, any, {"prefixes", 25, /*neighbours=*/true, last});
  }

  const Keys mix = data.mix(0);
  arena.Time({"the mix: mean", 15}, ByGet(mix, std::nullopt), InLmdb(arena, mix, std::nullopt));
  arena.Time({"the mix: p99", 3, "LMDB", kP99}, ByGet(mix, std::nullopt),
             InLmdb(arena, mix, std::nullopt));

  const std::string snapshots = "taking and dropping a snapshot, ns";
  if (!arena.Wants(snapshots)) return;
  std::vector<Runner> runners;
  for (const std::unique_ptr<Node>& node : arena.nodes()) {
    runners.push_back(
        Loop([&node](size_t /*i*/) { benchmark::DoNotOptimize(Must(node->GetSnapshot())); }));
  }
  goals.AtMost(snapshots, 200, Race(runners, {}));
}

void TimeReadsBeyondMemory(Arena& arena) {
  const DataSet& data = arena.data();
  const Row mix_row = {"beyond memory: the mix", 6, "RocksDB", {.count = DataSet::kStreamKeys / 8}};
  const Row cold_row = {
      "beyond memory: a key that is not in it", 1 / 1.1, "RocksDB", {.count = 4096}};
  if (data.size < Arena::kMostKeysByDefault ||
      !(arena.Wants(mix_row.name) || arena.Wants(cold_row.name)))
    return;
  arena.OpenWith((size_t{1} << 30) / 10'000'000 * data.size);
  const auto in_rocksdb = [&](const Keys& keys, std::optional<bool> present) {
    return Each(keys, present,
                [&db = arena.rocksdb(), value = std::string()](std::string_view key) mutable {
                  return db.Copy(key, value);
                });
  };

  // Every store first serves twice as many reads as there are keys, from other draws of the mix.
  for (size_t stream = 1; (stream - 1) * DataSet::kStreamKeys < 2 * data.size; ++stream) {
    const Keys keys = data.mix(stream);
    for (const std::unique_ptr<Node>& node : arena.nodes())
      ByGet(keys, std::nullopt) (*node)(0, keys.size());
    in_rocksdb(keys, std::nullopt)(0, keys.size());
  }
  const Keys mix = data.mix(0);
  arena.Time(mix_row, ByGet(mix, std::nullopt), in_rocksdb(mix, std::nullopt));

  const std::vector<uint32_t> order = Shuffled(data.size, 3);
  size_t next = 0;
  const Keys cold(8 * cold_row.rules.count, [&](size_t /*i*/) {
    while (true) {
      std::string key = data.key(order.at(next++));
      const auto in_memory = [&](const auto& node) { return node->TryGet(key).has_value(); };
      if (std::ranges::none_of(arena.nodes(), in_memory)) return key;
    }
  });
  arena.Time(cold_row, ByGet(cold, true), in_rocksdb(cold, true));
}

void TimeReadsUnderWrites(Arena& arena, Goals& goals) {
  constexpr int kBatchesPerSecond = 100;
  constexpr size_t kBatchKeys = 50;
  const std::string busy = "under writes: the mix's p99 at 5,000 keys a second, over that at rest";
  const std::string rewritten = "under writes: percent in memory once all has been rewritten twice";
  if (!arena.Wants(busy) && !arena.Wants(rewritten)) return;
  arena.OpenWithRoomForAll();
  arena.NoteOverwritten();
  const uint64_t version = std::random_device()();

  if (arena.Wants(busy)) {
    const Keys mix = arena.data().mix(0);
    // A turn lasts through several commits.
    const auto p99 = [&] {
      return Race({ByGet(mix, std::nullopt)(*arena.nodes()[0]),
                   ByGet(mix, std::nullopt)(*arena.nodes()[1])},
                  {.statistic = Statistic::kP99, .count = DataSet::kStreamKeys});
    };
    const std::vector<double> resting = p99();
    std::atomic<bool> stop = false;
    std::promise<void> started;
    auto writer = std::async(std::launch::async, [&] {
      std::optional<Pace> pace;
      Overwrite(arena, kBatchKeys, version, [&](size_t written) {
        if (written == 0) {
          pace.emplace(kBatchesPerSecond);
          started.set_value();
        }
        pace->Wait();
        return !stop;
      });
    });
    const absl::Cleanup stop_on_failure = [&] { stop = true; };
    started.get_future().wait();
    const Index before = arena.nodes()[1]->index();
    const Stopwatch watch;
    const std::vector<double> applying = p99();
    const double rate = Ratio((arena.nodes()[1]->index() - before) * kBatchKeys, watch.seconds());
    stop = true;
    writer.get();
    goals.AtMost(busy, 1.5, {applying[0] / resting[0], applying[1] / resting[1]});
    goals.AtLeast("under writes: keys a second that the proxy applied meanwhile", 4900, {rate});
  }

  // At 10 million keys this would take a quarter of an hour.
  if (!arena.Wants(rewritten) || arena.large()) return;
  Overwrite(arena, 2000, version + 1,
            [&](size_t written) { return written < 2 * arena.data().size; });
  std::vector<double> shares;
  for (const std::unique_ptr<Node>& node : arena.nodes()) {
    arena.deployment().CatchUp(*node);
    const NodeStats stats = Must(node->Stats());
    shares.push_back(100 * Ratio(stats.memory_keys, stats.keys));
  }
  goals.AtLeast(rewritten, 100, shares);
}

}  // namespace qs::bench
