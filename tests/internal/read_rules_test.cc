// The rules that keep one node's answers right, each with its race forced. scripts/break-rules.sh
// shows that every one of these suites can fail.
#include <algorithm>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "lib/util/hash.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Runs `inner` while the batch can be read from disk but the node has yet to announce it, by
// holding the lock that the announcement takes.
void WhileUnannounced(Store& root, const Batch& batch, const Hook::Step& inner) {
  const Index before = root.index();
  std::future<absl::StatusOr<Index>> write;
  const auto hold = [&] {
    if (write.valid()) return;
    write = std::async(std::launch::async, [&] { return root.Write(batch); });
    EXPECT_TRUE(Eventually([&] { return DatabaseOf(root)->index() > before; }));
    inner();
    EXPECT_EQ(root.index(), before);
  };
  internal::CommitNotifier& notifier = CoreOf(root).notifier();
  const internal::CommitNotifier::Subscription subscription(
      notifier, internal::CommitNotifier::kHeartbeat, hold);
  notifier.RequestHeartbeat();
  Must(write.get());
}

// The ways of reading one key that may fill the hot table.
struct Way {
  const char* name;
  Result (*read)(Node&, const std::string&);
};
constexpr Way kWays[] = {
    {"Get", [](Node& node, const std::string& key) { return node.Get(key); }},
    {"GetAsync",
     [](Node& node, const std::string& key) {
       const auto answer = std::make_shared<std::promise<Result>>();
       node.GetAsync(key, {}, [answer](Result result) { answer->set_value(std::move(result)); });
       return answer->get_future().get();
     }},
    {"MultiGet",
     [](Node& node, const std::string& key) -> Result {
       return Must(node.MultiGet({key})).entries[0];
     }},
};

// A batch's keys enter the filter before its commit.
using Rule1 = Rig;

TEST_F(Rule1, KeyIsInTheFilterWhenItsSyncStarts) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const auto excluded = [&] { return CoreOf(root).cache().Excludes(internal::Hash("b")); };
  ASSERT_TRUE(excluded());
  host("root").disk.sync.Interrupt([&] { Put(root, "b", "2"); }, [&] { EXPECT_FALSE(excluded()); });
}

TEST_F(Rule1, GetFindsWhatASnapshotHasSeen) {
  Store& root = OpenRoot();
  WhileUnannounced(root, Batch().Put("b", "1"), [&] {
    EXPECT_THAT(Must(root.GetSnapshot())->Get("b"), Holds("1"));
    EXPECT_THAT(root.Get("b"), Holds("1"));
  });
}

// A filter rebuild starts and swaps only between commits; meanwhile keys enter both filters.
using Rule2 = Rig;

TEST_F(Rule2, RebuildAskedForDuringACommitKeepsItsKey) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  // Nothing shows that a rebuild is waiting, so a busy machine gets several chances to start one.
  for (const char* key : {"k", "l", "m", "n"}) {
    std::future<void> rebuild;
    const auto ask = [&] {
      rebuild = std::async(std::launch::async, [&] { RebuildFilter(root); });
      rebuild.wait_for(absl::ToChronoMilliseconds(kChance));
    };
    host("root").disk.sync.Interrupt([&] { Put(root, key, "2"); }, ask);
    rebuild.get();
    EXPECT_THAT(root.Get(key), Holds("2"));
  }
}

TEST_F(Rule2, KeyCommittedDuringARebuildEntersBothFilters) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  Must(root.Compact());
  Put(root, "b", "2");  // With the head in memory, the first table read is the rebuild's scan.
  const uint64_t rebuilds = Must(root.Stats()).filter_rebuilds;
  host("root").disk.table_read.Interrupt([&] { RebuildFilter(root); },
                                         [&] {
                                           Put(root, "k", "3");
                                           EXPECT_THAT(root.Get("k"), Holds("3"));
                                         });
  EXPECT_GT(Must(root.Stats()).filter_rebuilds, rebuilds);
  EXPECT_THAT(root.Get("k"), Holds("3"));
}

// Snapshots and GetAt use neither filter nor hot table. A snapshot reads its index from its own
// meta record.
using Rule3 = Rig;

TEST_F(Rule3, ThePastKeepsAKeyThatTheFilterHasShed) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
  Delete(root, "a");
  RebuildFilter(root);
  ASSERT_TRUE(CoreOf(root).cache().Excludes(internal::Hash("a")));
  EXPECT_THAT(snapshot->Get("a"), Holds("1", 1));
  EXPECT_THAT(root.GetAt("a", 1), Holds("1", 1));
}

TEST_F(Rule3, ThePastNeitherFillsNorReadsTheHotTable) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
  Put(root, "a", "2");
  for (const bool hot : {false, true}) {
    ASSERT_EQ(IsHot(root, "a"), hot);
    EXPECT_THAT(snapshot->Get("a"), Holds("1", 1));
    EXPECT_THAT(root.GetAt("a", 1), Holds("1", 1));
    EXPECT_THAT(root.Get("a"), Holds("2", 2));
  }
}

TEST_F(Rule3, SnapshotOfAnUnannouncedCommitHasItsIndex) {
  Store& root = OpenRoot();
  WhileUnannounced(root, Batch().Put("a", "1"), [&] {
    const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
    EXPECT_THAT(snapshot->Get("a"), Holds("1", 1));
    EXPECT_EQ(snapshot->index(), 1);
    EXPECT_THAT(root.GetAt("a", 1), Holds("1", 1));
  });
}

// MultiGet and Scan show one index.
using Rule4 = Rig;

TEST_F(Rule4, ScanThatHasEndedDoesNotStartOverWhileItsNodeCloses) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const auto scanner = Must(root.Scan());
  EXPECT_TRUE(Must(scanner->Next()).has_value());
  // The commit keeps the close from taking the scan's view away.
  std::future<void> closing;
  host("root").disk.sync.Interrupt(
      [&] { Put(root, "b", "2"); },
      [&] {
        closing = std::async(std::launch::async, [&] { root.Close(); });
        EXPECT_TRUE(Eventually([&] { return CoreOf(root).closed(); }));
        EXPECT_THAT(scanner->Next(), StatusIs(absl::StatusCode::kCancelled));
      });
}

TEST_F(Rule4, CommitBetweenTheKeysOfAMultiGetIsUnseen) {
  Store& root = OpenRoot();
  Must(root.Write(Batch().Put("a", "1").Put("b", "1")));
  Entries read;
  host("root").access.Interrupt(
      [&] {
        read = Must(root.MultiGet({"a", "b"}));
      },
      [&] { Must(root.Write(Batch().Put("a", "2").Put("b", "2"))); });
  EXPECT_EQ(read.index, 1);
  EXPECT_THAT(read.entries, ElementsAre(Entry{"1", 1}, Entry{"1", 1}));
}

// Nothing calls out between two looks at the hot table, so this race is made wide, not forced.
TEST_F(Rule4, CommitsAmongTheHotKeysOfAMultiGetAreUnseen) {
  Store& root = OpenRoot();
  Put(root, "a", "0");
  std::future<void> writer = std::async(std::launch::async, [&] {
    for (int i = 1; i <= 2000; ++i) {
      Put(root, "a", std::to_string(i));
      Must(root.Get("a"));
    }
  });
  const std::vector<std::string> keys(500, "a");
  do {
    const Entries read = Must(root.MultiGet(keys));
    const Entry expected{std::to_string(read.index - 1), read.index};
    ASSERT_EQ(std::count(read.entries.begin(), read.entries.end(), expected), keys.size());
  } while (writer.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  writer.get();
}

TEST_F(Rule4, CommitDuringAScanIsUnseenEvenByItsFetches) {
  Store& root = OpenRoot();
  Batch first;
  Batch second;
  Contents expected;
  for (int i = 0; i < 600; ++i) {  // Several pages.
    first.Put(Key("k", i), "1");
    i % 2 == 0 ? second.Put(Key("k", i), "2") : second.Delete(Key("k", i));
    expected[Key("k", i)] = {"1", 1};
  }
  Must(root.Write(first));
  Proxy& proxy = OpenProxy();
  EvictAll(proxy);
  const std::unique_ptr<Snapshot> snapshot = Must(proxy.GetSnapshot());
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_TRUE(Must(ScanAll(proxy, {.read = kPatient})) == expected); },
      [&] { Reach(proxy, Must(root.Write(second))); });
  EXPECT_TRUE(Must(Drain(*Must(snapshot->Scan({.read = kPatient})))) == expected);
}

// Every key of a commit leaves the hot table before it. A read that began before the commit ended
// puts none back.
using Rule5 = Rig;

TEST_F(Rule5, KeysHaveLeftTheHotTableWhenTheirSyncStarts) {
  Store& root = OpenRoot();
  Must(root.Write(Batch().Put("a", "1").Put("b", "1")));
  Must(root.MultiGet({"a", "b"}));
  ASSERT_TRUE(IsHot(root, "a") && IsHot(root, "b"));
  host("root").disk.sync.Interrupt([&] { Must(root.Write(Batch().Put("a", "2").Delete("b"))); },
                                   [&] { EXPECT_FALSE(IsHot(root, "a") || IsHot(root, "b")); });
  EXPECT_THAT(root.Get("a"), Holds("2"));
  EXPECT_THAT(root.Get("b"), IsAbsent());
}

TEST_F(Rule5, ReadAroundACommitPutsNothingBack) {
  Store& root = OpenRoot();
  for (const Way& way : kWays) {
    SCOPED_TRACE(way.name);
    Put(root, way.name, "old");
    host("root").access.InterruptAnyThread(
        [&] { EXPECT_THAT(way.read(root, way.name), Holds("old")); },
        [&] { Put(root, way.name, "new"); });
    EXPECT_THAT(root.Get(way.name), Holds("new"));
  }
}

TEST_F(Rule5, ReadInsideACommitPutsNothingBack) {
  Store& root = OpenRoot();
  for (const Way& way : kWays) {
    SCOPED_TRACE(way.name);
    Put(root, way.name, "old");
    host("root").disk.sync.Interrupt([&] { Put(root, way.name, "new"); },
                                     [&] { EXPECT_THAT(way.read(root, way.name), Holds("old")); });
    EXPECT_THAT(root.Get(way.name), Holds("new"));
  }
}

// History expires by when a version was superseded. The horizon is durable before a compaction
// uses it.
using Rule8 = Rig;

TEST_F(Rule8, OldVersionThatWasJustSupersededIsKept) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  Expire(root);
  Put(root, "k", "2");
  Must(root.Compact());
  ASSERT_EQ(Must(root.Stats()).history_horizon, 1);
  EXPECT_THAT(root.GetAt("k", 1), Holds("1", 1));
  Expire(root);
  EXPECT_THAT(root.GetAt("k", 1), StatusIs(StatusCode::kOutOfRange));
}

TEST_F(Rule8, HorizonIsSyncedBeforeItIsUsedAndOutlastsAPowerCut) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  Put(root, "k", "2");
  Must(root.Compact());
  const auto horizon = [&] { return DatabaseOf(root)->history_start(); };
  host("root").disk.sync.InterruptAnyThread(
      [&] {
        clock_.Advance(2 * RetentionOptions().history);
        EXPECT_TRUE(Eventually([&] { return horizon() == 2; }));
      },
      [&] { EXPECT_EQ(horizon(), 0); });
  Must(DatabaseOf(root)->engine().Compact(internal::Column::kHistory));
  host("root").disk.powered = false;
  clock_.JumpWall(-2 * RetentionOptions().history);  // So that it cannot just expire again.
  EXPECT_THAT(OpenRoot().GetAt("k", 1), StatusIs(StatusCode::kOutOfRange));
}

// GetAt above the applied index is an error. A record that covers the index is returned whatever
// the horizon. Finding none below the horizon, checked after the read, is an error.
using Rule9 = Rig;

TEST_F(Rule9, IndexOfACommitInProgressIsInTheFuture) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  host("root").disk.sync.Interrupt(
      [&] { Put(root, "k", "2"); },
      [&] {
        EXPECT_THAT(root.GetAt("k", 2), StatusIs(StatusCode::kOutOfRange, HasSubstr("future")));
      });
}

TEST_F(Rule9, CurrentVersionBelowTheHorizonCanBeReadAndFetched) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  Put(root, "other", "2");
  Expire(root);
  ASSERT_EQ(Must(root.Stats()).history_horizon, 2);
  EXPECT_THAT(root.GetAt("k", 1), Holds("1", 1));
  EXPECT_THAT(OpenProxy().Get("k", kPatient), Holds("1", 1));
}

TEST_F(Rule9, VersionThatExpiresDuringTheReadIsAnError) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  Put(root, "k", "2");
  Must(root.Compact());
  host("root").disk.table_read.Interrupt(
      [&] {
        EXPECT_THAT(root.GetAt("k", 1), StatusIs(StatusCode::kOutOfRange, HasSubstr("too old")));
      },
      [&] { Expire(root); });
}

// Entries that share a commit each see those before them.
using Rule10 = Rig;

TEST_F(Rule10, WritersThatShareASyncAreAllInHistory) {
  Store& root = OpenRoot();
  const auto stats = [&] { return Must(root.Stats()); };
  Put(root, "k", "0");
  // A writer encodes just before it queues, so nearly every round has the two share a commit.
  for (uint64_t round = 0; round < 100; ++round) {
    const NodeStats before = stats();
    const std::string values[] = {Text(5000, 2 * round), Text(5000, 2 * round + 1)};
    std::vector<std::future<Index>> writes;
    host("root").disk.sync.Interrupt(
        [&] { Put(root, "other", std::to_string(round)); },
        [&] {
          for (const std::string& value : values) {
            writes.push_back(std::async(std::launch::async, Put, std::ref(root), "k", value));
          }
          EXPECT_TRUE(Eventually([&] { return stats().encodes == before.encodes + 2; }));
        });
    const Index indexes[] = {writes[0].get(), writes[1].get()};
    for (const int i : {0, 1})
      ASSERT_THAT(root.GetAt("k", indexes[i]), Holds(values[i], indexes[i]));
    if (stats().commits == before.commits + 2) return;
  }
  FAIL() << "the writers never shared a commit";
}

TEST_F(Rule10, FollowersApplyABacklogAsIfOneByOne) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  Proxy& proxy = OpenProxy();
  for (const char* name : {"replica", "proxy"}) network_.SetHold(name, 0);
  Put(root, "k", "1");
  Put(root, "k", "2");
  Delete(root, "k");
  for (const char* name : {"replica", "proxy"}) network_.SetHold(name, 3);
  for (Node* node : std::initializer_list<Node*>{&replica, &proxy}) {
    Reach(*node, 3);
    ASSERT_EQ(Must(node->Stats()).commits, 1);
    EXPECT_THAT(node->Get("k"), IsAbsent());
  }
  EXPECT_THAT(replica.GetAt("k", 1), Holds("1", 1));
  EXPECT_THAT(replica.GetAt("k", 2), Holds("2", 2));
}

// An entry is durable before it is visible, acknowledged or sent on.
using Rule11 = Rig;

TEST_F(Rule11, WhatWasAcknowledgedOrSeenOutlastsAPowerCut) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  Proxy& proxy = OpenProxy();
  Put(root, "k", "1");
  Reach(replica, 1);
  Reach(proxy, 1);
  for (const char* name : {"root", "replica", "proxy"}) host(name).disk.powered = false;
  EXPECT_THAT(OpenReplica("replica", {}).Get("k"), Holds("1", 1));
  EXPECT_THAT(OpenProxy({}).Get("k"), Holds("1", 1));
  EXPECT_THAT(OpenRoot().Get("k"), Holds("1", 1));
}

TEST_F(Rule11, EntryWhoseSyncFailsIsNeverSeenOrSent) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  Replica& replica = OpenReplica();
  const auto expect_unseen = [&] {
    EXPECT_THAT(replica.WaitFor(2, kChance), StatusIs(StatusCode::kDeadlineExceeded));
    EXPECT_THAT(root.Get("k"), Holds("1", 1));
    EXPECT_EQ(Must(root.GetSnapshot())->index(), 1);
    EXPECT_EQ(root.index(), 1);
  };
  host("root").disk.sync.Interrupt(
      [&] { EXPECT_THAT(root.Write(Batch().Put("k", "lost")), FailsWith(HasSubstr("power"))); },
      [&] {
        expect_unseen();
        host("root").disk.powered = false;
      });
  expect_unseen();
  Reach(replica, Put(OpenRoot(), "k", "2"));
  EXPECT_THAT(replica.Get("k"), Holds("2", 2));
}

}  // namespace
}  // namespace qs::test
