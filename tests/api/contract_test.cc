// What every Reader promises, checked on each role, in this process and through a Client.
#include <algorithm>
#include <atomic>
#include <future>
#include <random>
#include <string_view>
#include <vector>

#include "tests/api/common.h"

namespace qs::test {
namespace {

using std::string_literals::operator""s;  // NOLINT(misc-unused-using-decls): it is used.

struct Subject {
  const char* name;
  Role role;
  bool remote = false;
  bool valueless = false;
};

void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

class Contract : public ::testing::TestWithParam<Subject> {
 protected:
  Contract() {
    if (GetParam().role != Role::kRoot) {
      ReplicaHost& replica = deployment_.AddReplica();
      Use(replica);
      if (GetParam().role == Role::kProxy) {
        const ProxyOptions options = {.upstreams = {replica.address()}};
        Use(deployment_.AddProxy(GetParam().valueless ? Valueless(options) : options));
      }
    } else {
      Use(deployment_.root());
    }
  }

  Store& root() { return *deployment_.root(); }
  Reader& reader() { return client_ ? *client_ : static_cast<Reader&>(*node_); }
  static bool has_history() { return GetParam().role != Role::kProxy; }

  // Returns once the reader has the write.
  Index Write(const Batch& batch) {
    const bool remote = client_ && GetParam().role == Role::kRoot;
    const Index index = Must(remote ? client_->Write(batch) : root().Write(batch));
    Must(reader().WaitFor(index, kPatience));
    return index;
  }

  Deployment deployment_;
  Node* node_ = nullptr;

 private:
  template <typename HostType>
  void Use(HostType& host) {
    node_ = &*host;
    if (GetParam().remote) client_ = deployment_.Connect(host.address());
  }

  std::unique_ptr<Client> client_;
};

INSTANTIATE_TEST_SUITE_P(, Contract,
                         ::testing::Values(Subject{"Store", Role::kRoot},
                                           Subject{"Replica", Role::kReplica},
                                           Subject{"Proxy", Role::kProxy},
                                           Subject{"ProxyWithoutValues", Role::kProxy, false, true},
                                           Subject{"ClientOfStore", Role::kRoot, true},
                                           Subject{"ClientOfReplica", Role::kReplica, true},
                                           Subject{"ClientOfProxy", Role::kProxy, true, true}),
                         ::testing::PrintToStringParamName());

std::vector<std::string> KeysOf(const Contents& contents) {
  std::vector<std::string> keys;
  for (const auto& [key, entry] : contents) keys.push_back(key);
  return keys;
}

std::optional<Entry> Find(const Contents& contents, const std::string& key) {
  const auto found = contents.find(key);
  return found == contents.end() ? std::nullopt : std::optional(found->second);
}

// Up to `most` items, in the order in which they come.
std::vector<Item> Take(Scanner& scanner, size_t most = SIZE_MAX) {
  std::vector<Item> items;
  while (items.size() < most) {
    std::optional<Item> item = Must(scanner.Next());
    if (!item) break;
    items.push_back(*std::move(item));
  }
  return items;
}

std::vector<Item> ItemsOf(const Contents& contents, bool reverse) {
  std::vector<Item> items;
  for (const auto& [key, entry] : contents) items.push_back({key, entry});
  if (reverse) std::reverse(items.begin(), items.end());
  return items;
}

using Keys = std::vector<std::string_view>;

TEST_P(Contract, FollowsAKeyFromAbsentToDeleted) {
  ASSERT_OK(reader().WaitUntilReady(kPatience));
  EXPECT_EQ(reader().index(), 0U);
  EXPECT_THAT(reader().Get("k"), IsAbsent());
  EXPECT_THAT(ScanAll(reader()), IsOkAndHolds(IsEmpty()));

  const std::optional<std::string> values[] = {"one", "two", "", std::nullopt, "again"};
  Index expected = 0;
  for (const std::optional<std::string>& value : values) {
    EXPECT_EQ(Write(value ? Batch().Put("k", *value) : Batch().Delete("k")), ++expected);
    EXPECT_EQ(reader().index(), expected);
    for (int read = 0; read < 3; ++read) {  // Later reads come from a cache.
      EXPECT_EQ(Must(reader().Get("k")),
                value ? std::optional(Entry{*value, expected}) : std::nullopt);
    }
  }

  const Position position = StatsOf(reader()).position;
  EXPECT_EQ(position.role, GetParam().role);
  EXPECT_TRUE(position.ready);
  EXPECT_EQ(position.index, expected);
  EXPECT_EQ(position.generation, root().position().generation);
  EXPECT_EQ(StatsOf(reader()).database_id, StatsOf(root()).database_id);
}

TEST_P(Contract, KeysAndValuesAreAnyBytes) {
  Contents expected;
  Batch batch;
  for (const std::string& key : {"\0"s, "\0\0"s, "a"s, "a\0"s, "a\0\0"s, "a\0\1"s, "a\xff"s, "\n"s,
                                 "\xc3\x28"s, "\xff"s, "\xff\xff"s}) {
    expected[key] = {key + "\0\xfe"s, 1};
    batch.Put(key, expected[key].value);
  }
  Write(batch);
  EXPECT_EQ(CountReadable(reader(), expected), expected.size());
  EXPECT_THAT(ScanAll(reader()), IsOkAndHolds(expected));
  EXPECT_THAT(reader().Get("a\1"), IsAbsent());
}

TEST_P(Contract, MultiGetAnswersInTheOrderAsked) {
  Write(Batch().Put("a", "1").Put("empty", ""));
  Write(Batch().Put("b", "2"));
  const Entries found = Must(reader().MultiGet({"b", "none", "a", "b", "empty"}));
  EXPECT_THAT(found.entries,
              ElementsAre(Entry{"2", 2}, std::nullopt, Entry{"1", 1}, Entry{"2", 2}, Entry{"", 1}));
  EXPECT_EQ(found.index, 2U);
  EXPECT_THAT(Must(reader().MultiGet({})).entries, IsEmpty());
}

TEST_P(Contract, GetIntoAndMultiGetIntoReplaceWhatTheBuffersHeld) {
  const std::string large = Text(64 * kKiB, 1);
  Write(Batch().Put("large", large).Put("empty", ""));
  Write(Batch().Put("small", "v"));
  std::string value = "stale";
  Entries out;
  for (int read = 0; read < 3; ++read) {  // Later reads come from a cache.
    EXPECT_EQ(Must(reader().GetInto("large", value)), 1U);
    EXPECT_EQ(value, large);
    EXPECT_EQ(Must(reader().GetInto("small", value)), 2U);
    EXPECT_EQ(value, "v");
    EXPECT_EQ(Must(reader().GetInto("empty", value)), 1U);
    EXPECT_EQ(value, "");
    EXPECT_EQ(Must(reader().GetInto("none", value)), std::nullopt);

    ASSERT_OK(reader().MultiGetInto(Keys{"large", "none", "small", "small"}, out));
    EXPECT_THAT(out.entries,
                ElementsAre(Entry{large, 1}, std::nullopt, Entry{"v", 2}, Entry{"v", 2}));
    EXPECT_EQ(out.index, 2U);
    ASSERT_OK(reader().MultiGetInto(Keys{"none", "empty"}, out));
    EXPECT_THAT(out.entries, ElementsAre(std::nullopt, Entry{"", 1}));
  }
  ASSERT_OK(reader().MultiGetInto({}, out));
  EXPECT_THAT(out.entries, IsEmpty());
}

TEST_P(Contract, GetIntoTakesAKeyThatLiesInItsOwnBuffer) {
  const std::string long_value(1000, 'v');
  Write(Batch().Put("alias", "target").Put("target", long_value));
  for (int read = 0; read < 2; ++read) {
    std::string value = "alias";
    EXPECT_EQ(Must(reader().GetInto(value, value)), 1U);
    EXPECT_EQ(Must(reader().GetInto(value, value)), 1U);
    EXPECT_EQ(value, long_value);
  }
}

TEST_P(Contract, GetFirstGivesTheEarliestKeyThatExists) {
  const std::string large = Text(64 * kKiB, 1);
  Write(Batch().Put("a", "1").Put("empty", "").Put("large", large).Put("gone", "x"));
  Write(Batch().Put("b", "2").Delete("gone"));
  const struct {
    const char* name;
    Keys keys;
    std::optional<Match> match = {};
    std::string value = {};
  } cases[] = {
      {"the order asked decides", {"b", "a"}, Match{0, 2}, "2"},
      {"after absent and deleted keys", {"none", "gone", "a", "b"}, Match{2, 1}, "1"},
      {"an empty value exists", {"none", "empty", "a"}, Match{1, 1}, ""},
      {"a compressed value", {"none", "large"}, Match{1, 1}, large},
      {"a repeated key", {"none", "none", "b", "b"}, Match{2, 2}, "2"},
      {"all absent", {"none", "gone"}},
      {"no keys", {}},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    for (int read = 0; read < 3; ++read) {  // Later reads come from a cache.
      std::string value = "stale";
      EXPECT_EQ(Must(reader().GetFirst(c.keys, value)), c.match);
      EXPECT_EQ(c.match ? value : "", c.value);
    }
  }
}

TEST_P(Contract, GetFirstAndTheStartOfAScanFetchLittle) {
  Fill(root(), "k", 600, 100);
  deployment_.CatchUp(reader());
  if (GetParam().valueless) Must(node_->Compact());
  const auto fetched = [&] { return StatsOf(reader()).fetched_keys; };
  const std::string first = Key("k", 1);
  const std::string second = Key("k", 2);
  std::string value;
  EXPECT_EQ(Must(reader().GetFirst(Keys{"none", first, second}, value)), (Match{1, 1}));
  EXPECT_EQ(fetched(), GetParam().valueless ? 1U : 0U);
  for (const bool reverse : {false, true}) {
    const uint64_t before = fetched();
    const auto scanner = Must(reader().Scan({.reverse = reverse}));
    EXPECT_EQ(Take(*scanner, 1).at(0).key, Key("k", reverse ? 599 : 0));
    ASSERT_OK(scanner->Seek(Key("k", 300)));
    EXPECT_EQ(Take(*scanner, 1).at(0).key, Key("k", 300));
    EXPECT_LE(fetched() - before, 8U);
  }
}

TEST_P(Contract, ScanSelectsByPrefixRangeAndLimit) {
  const std::vector<std::string> all = {"a",      "a/1", "a/2", "a/3",  "a\xff",
                                        "a\xff!", "b",   "c",   "\xff", "\xff\xff"};
  Batch batch;
  for (const std::string& key : all) batch.Put(key, "of " + key);
  Write(batch.Put("a/gone", "x"));
  Write(Batch().Delete("a/gone"));

  const struct {
    const char* name;
    ScanOptions options;
    std::vector<std::string> want;
  } cases[] = {
      {"everything", {}, all},
      {"prefix", {.prefix = "a/"}, {"a/1", "a/2", "a/3"}},
      {"prefix that is a key", {.prefix = "b"}, {"b"}},
      {"prefix that ends in 0xff", {.prefix = "a\xff"}, {"a\xff", "a\xff!"}},
      {"prefix of 0xff alone", {.prefix = "\xff"}, {"\xff", "\xff\xff"}},
      {"prefix of nothing", {.prefix = "bb"}, {}},
      {"begin is included", {.begin = "c"}, {"c", "\xff", "\xff\xff"}},
      {"end is excluded", {.end = "a/2"}, {"a", "a/1"}},
      {"range within prefix", {.prefix = "a/", .begin = "a/2", .end = "a/3"}, {"a/2"}},
      {"range around prefix", {.prefix = "a/", .begin = "a", .end = "z"}, {"a/1", "a/2", "a/3"}},
      {"range beside prefix", {.prefix = "a/", .begin = "b"}, {}},
      {"empty range", {.begin = "b", .end = "b"}, {}},
      {"limit", {.prefix = "a/", .limit = 2}, {"a/1", "a/2"}},
      {"limit above the count", {.prefix = "b", .limit = 9}, {"b"}},
      {"keys only", {.keys_only = true}, all},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    Contents want;
    for (const std::string& key : c.want) want[key] = {c.options.keys_only ? "" : "of " + key, 1};
    EXPECT_THAT(ScanAll(reader(), c.options), IsOkAndHolds(want));

    ScanOptions reversed = c.options;
    reversed.reverse = true;
    if (want.size() == c.options.limit) continue;  // The limit keeps the other end, as below.
    EXPECT_EQ(Take(*Must(reader().Scan(reversed))), ItemsOf(want, /*reverse=*/true));
  }
  EXPECT_THAT(Take(*Must(reader().Scan({.prefix = "a/", .limit = 2, .reverse = true}))),
              ElementsAre(Item{"a/3", {"of a/3", 1}}, Item{"a/2", {"of a/2", 1}}));
}

TEST_P(Contract, SeekMovesEitherWayWithinTheRangeAtOneIndex) {
  Batch batch;
  for (const char* key : {"a", "b", "d", "f", "g"}) batch.Put(key, "old");
  Write(batch);
  const std::unique_ptr<Snapshot> snapshot = Must(reader().GetSnapshot());
  const ScanOptions up = {.begin = "b", .end = "g"};
  const ScanOptions down = {.begin = "b", .end = "g", .reverse = true};
  const std::unique_ptr<Scanner> scanners[] = {Must(reader().Scan(up)), Must(reader().Scan(down)),
                                               Must(snapshot->Scan(up)),
                                               Must(snapshot->Scan(down))};
  Write(Batch().Put("c", "new").Delete("d"));

  const struct {
    const char* key;
    const char* keys_up;
    const char* keys_down;
  } cases[] = {{"d", "df", "db"}, {"c", "df", "b"}, {"z", "", "fdb"},  {"", "bdf", ""},
               {"g", "", "fdb"},  {"a", "bdf", ""}, {"f", "f", "fdb"}, {"b", "bdf", "b"}};
  for (size_t i = 0; i < std::size(scanners); ++i) {
    for (const auto& c : cases) {
      SCOPED_TRACE("scanner " + std::to_string(i) + " to " + c.key);
      ASSERT_OK(scanners[i]->Seek(c.key));
      std::string keys;
      for (const Item& item : Take(*scanners[i])) keys += item.key;
      EXPECT_EQ(keys, i % 2 == 0 ? c.keys_up : c.keys_down);
      EXPECT_EQ(scanners[i]->index(), 1U);
    }
  }
}

TEST_P(Contract, SeekDropsWhatWasReadAheadAndTheLimitCountsOnlyWhatWasReturned) {
  const Contents contents = Fill(root(), "k", 2000, 10);
  deployment_.CatchUp(reader());
  for (const bool reverse : {false, true}) {
    const std::vector<Item> all = ItemsOf(contents, reverse);
    const auto scanner =
        Must(reader().Scan({.limit = 1000, .read = kPatiently, .reverse = reverse}));
    EXPECT_EQ(Take(*scanner, 700), std::vector(all.begin(), all.begin() + 700));
    ASSERT_OK(scanner->Seek(all[1500].key));
    ASSERT_OK(scanner->Seek(all[10].key));
    EXPECT_EQ(Take(*scanner), std::vector(all.begin() + 10, all.begin() + 310));
    ASSERT_OK(scanner->Seek(all[0].key));
    EXPECT_THAT(Take(*scanner), IsEmpty());
  }
}

TEST_P(Contract, NextIntoReplacesWhatTheItemHeldAndMixesWithNext) {
  Batch batch;
  for (int i = 0; i < 200; ++i) {
    const size_t bytes = i % 13 == 0 ? 6 * kKiB : i % 7 * 20;
    batch.Put(Key("k", i), i % 2 == 0 ? Text(bytes, i) : RandomBytes(bytes, i));
  }
  Write(batch);
  for (const bool keys_only : {false, true}) {
    std::vector<Item> expected;
    for (const auto& [key, value] : batch.operations()) {
      expected.push_back({key, {keys_only ? "" : value.value_or(""), root().index()}});
    }
    const auto scanner = Must(reader().Scan({.keys_only = keys_only, .read = kPatiently}));
    std::vector<Item> items;
    for (Item item = {"left", {"over", 9}}; Must(scanner->NextInto(item));) {
      items.push_back(item);
      if (items.size() % 5 != 0) continue;
      for (Item& next : Take(*scanner, 1)) items.push_back(std::move(next));
    }
    EXPECT_EQ(items, expected);
  }
}

TEST_P(Contract, ALongScanShowsOneIndex) {
  Contents before = Fill(root(), "k", 1500, 2 * kKiB);
  deployment_.CatchUp(reader());
  const Index index = root().index();
  const std::unique_ptr<Scanner> scanner = Must(reader().Scan({.read = kPatiently}));
  EXPECT_EQ(Must(scanner->Next()), (Item{Key("k", 0), before.extract(Key("k", 0)).mapped()}));

  Write(Batch().Put(Key("k", 1400), "new").Delete(Key("k", 1499)).Put("later", "x"));
  EXPECT_THAT(Drain(*scanner), IsOkAndHolds(before));
  EXPECT_EQ(scanner->index(), index);
  EXPECT_EQ(Must(scanner->Next()), std::nullopt);
}

TEST_P(Contract, ASnapshotIgnoresLaterWritesAndCompaction) {
  Write(Batch().Put("changed", "old").Put("deleted", "old").Put("same", "old"));
  const Contents before = Must(ScanAll(reader()));
  const std::unique_ptr<Snapshot> snapshot = Must(reader().GetSnapshot());
  Write(Batch().Put("changed", "new").Delete("deleted").Put("added", "new"));
  ASSERT_OK(node_->Compact());

  EXPECT_EQ(snapshot->index(), 1U);
  EXPECT_THAT(snapshot->Get("changed"), Holds("old", 1));
  EXPECT_THAT(snapshot->Get("deleted"), Holds("old", 1));
  EXPECT_THAT(snapshot->Get("added"), IsAbsent());
  const Entries found = Must(snapshot->MultiGet({"added", "deleted"}));
  EXPECT_THAT(found.entries, ElementsAre(std::nullopt, Entry{"old", 1}));
  EXPECT_EQ(found.index, 1U);
  EXPECT_THAT(Drain(*Must(snapshot->Scan())), IsOkAndHolds(before));

  // What the snapshot read did not get into a cache.
  EXPECT_THAT(reader().Get("changed"), Holds("new", 2));
  EXPECT_THAT(reader().Get("deleted"), IsAbsent());
}

TEST_P(Contract, EveryKindOfGetAgrees) {
  Answers answers;
  const std::string large = Text(64 * kKiB, 1);
  Write(Batch().Put("small", "v").Put("large", large));
  const Contents contents = {{"small", {"v", 1}}, {"large", {large, 1}}};
  size_t asked = 0;
  for (const std::string key : {"small", "large", "none", "small", "large"}) {
    SCOPED_TRACE(key);
    const Result want = Find(contents, key);
    EXPECT_EQ(reader().TryGet(key).value_or(want), want);
    reader().GetAsync(key, kPatiently, answers.Callback());
    EXPECT_EQ(answers.Await(++asked).back(), want);
    const std::optional<StoredEntry> stored = Must(reader().GetStored(key));
    EXPECT_EQ(stored ? std::optional(Must(Decode(*stored))) : std::nullopt, *want);
  }
  reader().Close();
  EXPECT_EQ(answers.received().size(), asked);
}

TEST_P(Contract, WaitForEndsWithTheWriteOrTheTimeout) {
  EXPECT_THAT(reader().WaitFor(1, kBriefly), StatusIs(kDeadlineExceeded));
  auto waiting = std::async(std::launch::async, [&] { return reader().WaitFor(2, kPatience); });
  Put(root(), "k", "one");
  Put(root(), "k", "two");
  EXPECT_OK(waiting.get());
  EXPECT_THAT(reader().Get("k"), Holds("two", 2));
  EXPECT_OK(reader().WaitFor(1, absl::InfiniteDuration()));
}

TEST_P(Contract, HistoryIsAnsweredOrRefusedByRole) {
  Write(Batch().Put("k", "one"));
  Write(Batch().Put("k", "two"));
  std::vector<Difference> differences;
  const absl::Status diff =
      reader().Diff(1, 2, [&](Difference d) { differences.push_back(std::move(d)); });
  if (!has_history()) {
    EXPECT_THAT(reader().GetAt("k", 1), StatusIs(kFailedPrecondition));
    EXPECT_THAT(reader().History("k"), StatusIs(kFailedPrecondition));
    EXPECT_THAT(diff, StatusIs(kFailedPrecondition));
    EXPECT_FALSE(reader().GetDigest(1).ok());
    return;
  }
  EXPECT_THAT(reader().GetAt("k", 0), IsAbsent());
  EXPECT_THAT(reader().GetAt("k", 1), Holds("one", 1));
  EXPECT_THAT(reader().GetAt("k", 3), StatusIs(kOutOfRange));
  EXPECT_THAT(Must(reader().History("k")).versions,
              ElementsAre(Version{2, "two"}, Version{1, "one"}));
  EXPECT_OK(diff);
  EXPECT_THAT(differences, ElementsAre(Difference{"k", Entry{"one", 1}, Entry{"two", 2}}));
  EXPECT_EQ(Must(reader().GetDigest(1)), Must(root().GetDigest(1)));
}

TEST_P(Contract, AWatchGivesContentsThenWholeBatches) {
  using enum WatchEvent::Kind;
  Write(Batch().Put("w/a", "1").Put("other", "x"));
  const std::unique_ptr<Watcher> watcher = Must(reader().Watch({.prefix = "w/"}));
  EXPECT_EQ(watcher->cursor(), std::nullopt);
  const auto expect_next = [&](WatchEvent::Kind kind, const std::vector<Change>& changes) {
    const WatchEvent event = Must(watcher->Next(kPatience));
    EXPECT_EQ(event.kind, kind);
    EXPECT_EQ(event.changes, changes);
    return event.cursor;
  };
  expect_next(kContents, {{"w/a", Entry{"1", 1}}});
  EXPECT_EQ(expect_next(kSynced, {}).index, 1U);
  EXPECT_THAT(watcher->Next(kBriefly), StatusIs(kDeadlineExceeded));

  Write(Batch().Put("other", "y"));
  Write(Batch().Put("w/c", "").Delete("w/a").Put("w/b", "2").Put("x", "z"));
  Write(Batch().Put("w/b", "3"));
  const Cursor cursor =
      expect_next(kBatch, {{"w/a", std::nullopt}, {"w/b", Entry{"2", 3}}, {"w/c", Entry{"", 3}}});
  EXPECT_EQ(cursor.index, 3U);
  EXPECT_EQ(watcher->cursor(), cursor);
  EXPECT_EQ(expect_next(kBatch, {{"w/b", Entry{"3", 4}}}).index, 4U);
}

TEST_P(Contract, CloseEndsWaitsAndCancelsLaterCalls) {
  Answers answers;
  Write(Batch().Put("k", "v"));
  EXPECT_THAT(reader().Get("k"), Holds("v"));
  const std::unique_ptr<Scanner> scanner = Must(reader().Scan());
  const std::unique_ptr<Snapshot> snapshot = Must(reader().GetSnapshot());
  const Cursor now = {.generation = root().position().generation, .index = 1};
  const std::unique_ptr<Watcher> watcher = Must(reader().Watch({.after = now}));
  auto waiting = std::async(std::launch::async, [&] { return reader().WaitFor(9, kPatience); });
  auto watching = std::async(std::launch::async, [&] { return watcher->Next(kPatience); });
  EXPECT_THAT(reader().WaitFor(9, kBriefly), StatusIs(kDeadlineExceeded));

  reader().Close();
  reader().Close();
  reader().GetAsync("k", {}, answers.Callback());
  std::string value;
  Entries entries;
  const std::pair<const char*, absl::Status> calls[] = {
      {"WaitFor in progress", waiting.get()},
      {"Watcher::Next in progress", watching.get().status()},
      {"Get", reader().Get("k").status()},
      {"Get of an absent key", reader().Get("none").status()},
      {"GetAsync", answers.Await(1).at(0).status()},
      {"GetStored", reader().GetStored("k").status()},
      {"MultiGet", reader().MultiGet({"k"}).status()},
      {"GetInto", reader().GetInto("k", value).status()},
      {"MultiGetInto", reader().MultiGetInto(Keys{"k"}, entries)},
      {"GetFirst", reader().GetFirst(Keys{"none", "k"}, value).status()},
      {"Scan", reader().Scan().status()},
      {"GetSnapshot", reader().GetSnapshot().status()},
      {"Watch", reader().Watch().status()},
      {"WaitFor", reader().WaitFor(1, kPatience)},
      {"GetDigest", reader().GetDigest().status()},
      {"Scanner::Seek", scanner->Seek("k")},
      {"Scanner::Next", scanner->Next().status()},
      {"Snapshot::Get", snapshot->Get("k").status()},
      {"Watcher::Next", watcher->Next(kPatience).status()},
  };
  for (const auto& [name, status] : calls) EXPECT_THAT(status, StatusIs(kCancelled)) << name;
}

TEST_P(Contract, GetFirstJudgesAllItsKeysAtOneIndex) {
  // Each write moves the one key that exists, so a torn read would find neither.
  constexpr Index kWrites = 100;
  Write(Batch().Put("odd", "1"));
  auto reading = std::async(std::launch::async, [&] {
    std::string value;
    for (Index seen = 0; seen < kWrites && !HasFailure();) {
      const std::optional<Match> match =
          Must(reader().GetFirst(Keys{"even", "odd"}, value, kPatiently));
      ASSERT_TRUE(match.has_value());
      EXPECT_EQ(match->position, match->index % 2);
      EXPECT_EQ(value, std::to_string(match->index));
      EXPECT_GE(match->index, std::exchange(seen, match->index));
    }
  });
  const char* const names[] = {"even", "odd"};
  for (Index i = 2; i <= kWrites; ++i) {
    Must(root().Write(Batch().Put(names[i % 2], std::to_string(i)).Delete(names[1 - i % 2])));
  }
  reading.get();
}

TEST_P(Contract, ConcurrentReadersSeeWholeBatchesAndNeverGoBack) {
  constexpr Index kWrites = 100;
  Write(Batch().Put("a", "1").Put("b", "1"));
  std::atomic<Index> newest_seen = 1;
  const auto read_until_last = [&] {
    for (Index floor = 0; floor < kWrites && !HasFailure();) {
      floor = std::max(newest_seen.load(), reader().index());
      const Entry a = Must(reader().Get("a", kPatiently)).value();
      const Entry b = Must(reader().Get("b", kPatiently)).value();
      EXPECT_GE(a.index, floor);
      EXPECT_GE(b.index, a.index);
      const Entries both = Must(reader().MultiGet({"a", "b"}, kPatiently));
      const Entry want = {std::to_string(both.index), both.index};
      EXPECT_THAT(both.entries, ElementsAre(want, want));
      EXPECT_GE(both.index, b.index);
      newest_seen = both.index;
    }
  };
  auto first = std::async(std::launch::async, read_until_last);
  auto second = std::async(std::launch::async, read_until_last);
  for (Index i = 2; i <= kWrites; ++i) {
    EXPECT_OK(root().Write(Batch().Put("a", std::to_string(i)).Put("b", std::to_string(i))));
  }
  first.get();
  second.get();
}

// Few keys and few values, so that overwrites, identical puts and deletes of nothing are common.
class RandomHistory {
 public:
  explicit RandomHistory(uint64_t seed) : random_(seed) {}

  size_t Below(size_t bound) { return random_() % bound; }

  std::string AnyKey() {
    std::string key(1 + Below(3), '\0');
    for (char& byte : key) byte = "\0a\xff"[Below(3)];
    return key;
  }

  // Makes up the next batch and adds its outcome to `states`.
  Batch Next() {
    Batch batch;
    std::map<std::string, std::optional<std::string>> last;
    for (size_t left = 1 + Below(5); left > 0; --left) {
      const std::string key = AnyKey();
      last[key] = Below(3) == 0 ? std::nullopt : std::optional(values_[Below(values_.size())]);
      last[key] ? batch.Put(key, *last[key]) : batch.Delete(key);
    }
    Contents state = states.back();
    for (const auto& [key, value] : last) {
      if (!value) {
        state.erase(key);
      } else if (!state.contains(key) || state[key].value != *value) {
        state[key] = {*value, states.size()};
      }
    }
    states.push_back(std::move(state));
    return batch;
  }

  std::vector<Contents> states = {{}};  // By index.

 private:
  std::mt19937_64 random_;
  std::vector<std::string> values_ = {"", "x", Text(300, 1), Text(9000, 2), RandomBytes(5000, 3)};
};

TEST_P(Contract, ARandomHistoryMatchesAMap) {
  const uint64_t seed = 1 + GTEST_FLAG_GET(random_seed);
  SCOPED_TRACE("seed " + std::to_string(seed));
  RandomHistory history(seed);
  Mirror mirror(reader());
  std::unique_ptr<Snapshot> snapshot = Must(reader().GetSnapshot());

  for (Index index = 1; index <= 150 && !HasFailure(); ++index) {
    SCOPED_TRACE("index " + std::to_string(index));
    ASSERT_EQ(Write(history.Next()), index);
    const Contents& now = history.states[index];
    const std::string key = history.AnyKey();
    const std::string other = history.AnyKey();
    EXPECT_EQ(Must(reader().Get(key)), Find(now, key));
    EXPECT_THAT(Must(reader().MultiGet({other, key})).entries,
                ElementsAre(Find(now, other), Find(now, key)));
    EXPECT_EQ(Must(snapshot->Get(key)), Find(history.states[snapshot->index()], key));
    if (has_history()) {
      const Index past = history.Below(index + 1);
      EXPECT_EQ(Must(reader().GetAt(key, past)), Find(history.states[past], key)) << past;
    }

    Contents selected = now;
    std::erase_if(selected, [&](const auto& item) { return !item.first.starts_with(other); });
    EXPECT_EQ(Must(ScanAll(reader(), {.prefix = other})), selected);
    const auto downwards = Must(reader().Scan({.prefix = other, .reverse = true}));
    EXPECT_EQ(Take(*downwards), ItemsOf(selected, /*reverse=*/true));
    ASSERT_OK(downwards->Seek(key));
    selected.erase(selected.upper_bound(key), selected.end());
    EXPECT_EQ(Take(*downwards), ItemsOf(selected, /*reverse=*/true));

    if (index % 40 == 0) {
      snapshot = Must(reader().GetSnapshot());
      mirror.CatchUp(root());
      EXPECT_EQ(mirror.contents(), now);
    }
    if (index == 100) Must(node_->Compact());
  }
  const Contents& last = history.states.back();
  EXPECT_EQ(KeysOf(Must(ScanAll(reader(), {.keys_only = true}))), KeysOf(last));
  const Digest digest = Must(reader().GetDigest());
  EXPECT_EQ(digest, Must(root().GetDigest()));
  EXPECT_EQ(digest.keys, last.size());
}

TEST_P(Contract, KnowsWhenEachKeyExpires) {
  // Enough keys for several pages, of which every third expires.
  Batch batch;
  for (int i = 0; i < 60; ++i) {
    batch.Put(Key("k", i), "v", i % 3 == 0 ? Hours(1 + i) : absl::InfiniteDuration());
  }
  Write(batch);
  const absl::Time written = Must(root().ListWrites({})).writes.at(0).time;
  const auto expiry = [&](int i) {
    return i % 3 == 0 ? written + Hours(1 + i) : absl::InfiniteFuture();
  };
  for (const bool keys_only : {false, false, true}) {  // The second finds a proxy's values held.
    const auto scan = Must(reader().Scan({.keys_only = keys_only}));
    for (int i = 0; i < 60; i += i == 7 ? 20 : 1) {
      if (i == 27) Must(scan->Seek(Key("k", i)));
      ASSERT_EQ(Must(scan->Next()).value().key, Key("k", i));
      EXPECT_EQ(scan->expires(), expiry(i)) << i;
    }
  }
  EXPECT_EQ(Must(reader().GetExpiry(Key("k", 3))), expiry(3));
  EXPECT_EQ(Must(reader().GetExpiry(Key("k", 4))), absl::InfiniteFuture());
  EXPECT_EQ(Must(reader().GetExpiry("k")), std::nullopt);
  EXPECT_EQ(Must(reader().GetDigest()), Must(root().GetDigest()));
}

TEST_P(Contract, ListsWritesWithTheirMessages) {
  // A proxy keeps its log only as long as its window, and this one has none.
  if (GetParam().valueless) {
    Write(Batch().Put("k", "v"));
    const WriteList list = Must(reader().ListWrites({}));
    EXPECT_EQ(list.first_index + list.writes.size(), 2);
    return;
  }
  Write(Batch().Put("a/1", "v").Put("a/2", "v").Put("b", "v").SetMessage("first"));
  Write(Batch().RequireUnchanged("a/", 1).DeletePrefix("a/").Put("a/3", "v").SetMessage("second"));
  const WriteQuery query{.prefix = "a/", .max_keys = 2};
  const WriteList list = Must(reader().ListWrites(query));
  EXPECT_EQ(list.writes, Must(root().ListWrites(query)).writes);
  ASSERT_EQ(list.writes.size(), 2);
  const WriteRecord& last = list.writes.front();
  EXPECT_EQ(last, (WriteRecord{2, last.time, last.author, "second", 1, 2, {"a/1", "a/2"}}));
  EXPECT_THAT(reader().IndexAt(last.time), IsOkAndHolds(2));
  EXPECT_THAT(reader().IndexAt(absl::UnixEpoch()), IsOkAndHolds(0));
}

}  // namespace
}  // namespace qs::test
