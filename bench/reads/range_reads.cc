// The reads of many keys in order. The peers reuse one iterator, and copy each key and value.
#include <algorithm>
#include <cstdio>
#include <string>

#include "bench/reads/rows.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

template <typename Cursor>
Runner InPeer(Cursor cursor, const Keys& starts, size_t length, bool reverse) {
  return Loop([cursor, &starts, length, reverse, item = Record()](size_t i) mutable {
    Expect(cursor.Read(starts[i], reverse, length, item) >= std::min<size_t>(length, 1000));
  });
}

// A scan from `start` on, or down from just below it.
ScanOptions From(std::string_view start, bool reverse) {
  ScanOptions options;
  (reverse ? options.end : options.begin) = start;
  options.reverse = reverse;
  // The peers fill their caches too.
  options.read.fill_cache = true;
  return options;
}

size_t Take(Scanner& scanner, size_t most) {
  size_t taken = 0;
  while (taken < most && Found(scanner.Next())) ++taken;
  return taken;
}

size_t TakeInto(Scanner& scanner, size_t most, Item& item) {
  size_t taken = 0;
  for (; taken < most; ++taken) {
    const absl::StatusOr<bool> found = scanner.NextInto(item);
    if (!found.ok()) [[unlikely]] {
      Check(found.status());
    }
    if (!*found) break;
  }
  return taken;
}

// The other ways to read one item in order.
void TimeOtherScans(Arena& arena, const Keys& starts) {
  const auto time = [&](const std::string& name, const std::function<Runner(Node&)>& of_node) {
    if (!arena.Wants(name)) return;
    arena.Time({name, 0, "RocksDB", {.warm_up = starts.size()}}, of_node,
               InPeer(arena.rocksdb().NewCursor(), starts, 1, false));
  };
  time("scan: the first item, with default options and no limit", [&](Node& node) {
    return Loop([&node, &starts](size_t i) {
      Expect(Take(*Must(node.Scan({.begin = std::string(starts[i])})), 1) == 1);
    });
  });
  time("scan: the first item, through a snapshot", [&](Node& node) {
    return Loop([snapshot = std::shared_ptr(Must(node.GetSnapshot())), &starts](size_t i) {
      Expect(Take(*Must(snapshot->Scan(From(starts[i], false))), 1) == 1);
    });
  });
  time("scan: `Seek` and one item", [&](Node& node) {
    return Loop([scanner = std::shared_ptr(Must(node.Scan(From("", false)))), &starts](size_t i) {
      Check(scanner->Seek(starts[i]));
      Expect(Take(*scanner, 1) == 1);
    });
  });
}

// The followers began from a snapshot, so only the root has the history of the load.
void TimeDiff(Arena& arena) {
  const std::string name = "`Diff` across a write of 1 MiB, on the root";
  if (!arena.Wants(name)) return;
  Store& root = arena.deployment().root();
  // The newest write holds the large values, so this takes the one before it.
  const Index last = std::max<Index>(root.index() - 1, 1);
  if (absl::IsOutOfRange(root.Diff(last - 1, last, [](const Difference& /*change*/) {}))) {
    fmt::print(stderr, "the root's history has expired, so Diff is left out; use a new --dir\n");
    return;
  }
  arena.Time(
      {name},
      [&](Node& node) {
        if (node.position().role == Role::kProxy) return Runner();
        return Loop([&root, last](size_t /*i*/) {
          size_t changes = 0;
          Check(root.Diff(last - 1, last, [&](const Difference& /*change*/) { ++changes; }));
          Expect(changes > 0);
        });
      },
      nullptr);
}

}  // namespace

void TimeScans(Arena& arena) {
  // The blocks of these scans fit in every store's cache, but not in the CPU's. No scan starts so
  // near an end of the data that it runs out of keys.
  const DataSet& data = arena.data();
  constexpr size_t kLongest = 1000;
  if (data.size <= 2 * kLongest) return;
  const std::vector<uint32_t> order = Shuffled(data.size - 2 * kLongest, 4);
  for (const size_t length : {1, 10, 1000}) {
    const Keys starts(length == kLongest ? 128 : 8192,
                      [&](size_t i) { return data.key(kLongest + order[i % order.size()]); });
    for (const bool reverse : {false, true}) {
      const std::string name = fmt::format("scan of {}{}", length, reverse ? ", reverse" : "");
      if (!arena.Wants(name + ": `NextInto`") && !arena.Wants(name + ": `Next`")) continue;
      const auto by = [&](bool into) {
        return [&starts, length, reverse, into](Node& node) {
          return Loop([&node, &starts, length, reverse, into, item = Item()](size_t i) mutable {
            ScanOptions options = From(starts[i], reverse);
            options.limit = length;
            const std::unique_ptr<Scanner> scanner = Must(node.Scan(options));
            Expect((into ? TakeInto(*scanner, length, item) : Take(*scanner, length)) == length);
          });
        };
      };
      const RaceRules rules = {.warm_up = starts.size()};
      for (const bool into : {true, false}) {
        arena.Time({name + (into ? ": `NextInto`" : ": `Next`"), 1 / 1.15, "RocksDB", rules},
                   by(into), InPeer(arena.rocksdb().NewCursor(), starts, length, reverse));
      }
      arena.Time({name + ": `NextInto`", 0, "LMDB", rules}, by(true),
                 InPeer(arena.lmdb().NewCursor(), starts, length, reverse));
    }
    if (length == 1) TimeOtherScans(arena, starts);
  }
}

void TimeWholeDataCalls(Arena& arena) {
  const DataSet& data = arena.data();
  const std::vector<uint32_t> order = Shuffled(data.size, 5);
  const Keys prefixes(2048, [&](size_t i) { return data.key(order[i % order.size()]); });
  arena.Time(
      {"`Watch`: the contents of a prefix with one key"},
      [&](Node& node) {
        return Loop([&node, &prefixes](size_t i) {
          const auto watcher = Must(node.Watch({.prefix = std::string(prefixes[i])}));
          Expect(!Must(watcher->Next(absl::Minutes(1))).changes.empty());
        });
      },
      InPeer(arena.lmdb().NewCursor(), prefixes, 1, false));
  arena.Time(
      {"`WaitFor` an index that has been reached"},
      [](Node& node) {
        return Loop([&node](size_t /*i*/) { Check(node.WaitFor(1, absl::Minutes(1))); });
      },
      nullptr);
  arena.Time(
      {"`Stats`"},
      [](Node& node) {
        return Loop([&node](size_t /*i*/) { Expect(Must(node.Stats()).keys > 0); });
      },
      nullptr);

  TimeDiff(arena);

  // Seven passes over 10 million keys would take minutes.
  if (arena.large()) return;
  const Keys first(1, data.key);
  const RaceRules once = {.count = 1};
  const auto lmdb = [&] { return InPeer(arena.lmdb().NewCursor(), first, SIZE_MAX, false); };
  arena.Time(
      {"all the data: a scan", 0, "LMDB", once},
      [&](Node& node) {
        return Loop([&node, &data](size_t /*i*/) {
          Expect(Take(*Must(node.Scan()), SIZE_MAX) > data.size);
        });
      },
      lmdb());
  arena.Time(
      {"all the data: `GetDigest`", 0, "LMDB", once},
      [&](Node& node) {
        return Loop(
            [&node, &data](size_t /*i*/) { Expect(Must(node.GetDigest()).keys > data.size); });
      },
      lmdb());
}

}  // namespace qs::bench
