// The rules that keep one node's answers right, each with its race forced. scripts/break-rules.sh
// shows that every one of these suites can fail.
#include <array>
#include <atomic>
#include <future>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/db/read_path.h"
#include "lib/db/table_loader.h"
#include "lib/util/hash.h"
#include "lib/util/read_meter.h"
#include "qs/v1/replication.pb.h"
#include "tests/internal/blocked.h"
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

// Runs `outer`, and `inner` just after that has taken its first value of over a kibibyte from the
// hot table.
void AfterLargeHit(const Hook::Step& outer, const Hook::Step& inner) {
  struct Meter final : internal::ReadMeter {
    void AddToAnswer(size_t /*bytes*/) override { hook.Reach(); }
    void NeedBlock(size_t /*bytes*/) override {}
    void Release() override {}

    Hook hook;
  } meter;
  meter.hook.Interrupt(outer, inner);
}

std::string Large(char fill) { return std::string(2000, fill); }

Result ViaMultiGet(auto& reader, const std::string& key) {
  return Must(reader.MultiGet({key})).entries[0];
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
    {"MultiGet", [](Node& node, const std::string& key) { return ViaMultiGet(node, key); }},
    {"GetFirst",
     [](Node& node, const std::string& key) -> Result {
       std::string value;
       const std::optional<Match> match =
           Must(node.GetFirst(std::array<std::string_view, 2>{"none", key}, value));
       return Entry{value, match.value().index};
     }},
    {"snapshot",
     [](Node& node, const std::string& key) { return Must(node.GetSnapshot())->Get(key); }},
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
  // The thread may also rest behind the node's own work on the filter, so there are several rounds.
  for (const char* key : {"k", "l", "m", "n"}) {
    std::optional<Background> rebuild;
    host("root").disk.sync.Interrupt(
        [&] { Put(root, key, "2"); },
        [&] { rebuild.emplace([&] { RebuildFilter(root); }).AwaitRest(); });
    rebuild->Join();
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
  Chill(root);
  Entries read;
  host("root").access.Interrupt(
      [&] {
        read = Must(root.MultiGet({"a", "b"}));
      },
      [&] { Must(root.Write(Batch().Put("a", "2").Put("b", "2"))); });
  EXPECT_EQ(read.index, 1);
  EXPECT_THAT(read.entries, ElementsAre(Entry{"1", 1}, Entry{"1", 1}));
}

TEST_F(Rule4, CommitAmongTheHotKeysOfAMultiGetIsSeenWholeOrNotAtAll) {
  Store& root = OpenRoot();
  Must(root.Write(Batch().Put("a", Large('1')).Put("b", "1")));
  Entries read;
  AfterLargeHit(
      [&] {
        read = Must(root.MultiGet({"a", "b"}));
      },
      [&] { Must(root.Write(Batch().Put("a", "2").Put("b", "2"))); });
  EXPECT_EQ(read.index, 2);
  EXPECT_THAT(read.entries, ElementsAre(Entry{"2", 2}, Entry{"2", 2}));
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
    Chill(root);
    host("root").access.InterruptAnyThread(
        [&] { EXPECT_THAT(way.read(root, way.name), Holds("old")); },
        [&] { Delete(root, way.name); });  // A new value in the table would keep the old one out.
    EXPECT_THAT(root.Get(way.name), IsAbsent());
    EXPECT_EQ(Must(root.Stats()).memory_keys, 0);
  }
}

TEST_F(Rule5, ReadInsideACommitPutsNothingBack) {
  Store& root = OpenRoot();
  for (const Way& way : kWays) {
    SCOPED_TRACE(way.name);
    Put(root, way.name, "old");
    Chill(root);
    host("root").disk.sync.Interrupt([&] { Delete(root, way.name); },
                                     [&] { EXPECT_THAT(way.read(root, way.name), Holds("old")); });
    EXPECT_THAT(root.Get(way.name), IsAbsent());
    EXPECT_EQ(Must(root.Stats()).memory_keys, 0);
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
        clock_.Advance(2 * StoreOptions().retention.history);
        EXPECT_TRUE(Eventually([&] { return horizon() == 2; }));
      },
      [&] { EXPECT_EQ(horizon(), 0); });
  Must(DatabaseOf(root)->engine().Compact(internal::Column::kHistory));
  host("root").disk.powered = false;
  clock_.JumpWall(-2 * StoreOptions().retention.history);  // So that it cannot just expire again.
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
  Chill(root);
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
  const auto frames = std::make_shared<std::atomic<int>>(0);
  host("replica").EditFrames([frames](const v1::FollowRequest& /*request*/, v1::Frame& /*frame*/) {
    ++*frames;
    return absl::OkStatus();
  });
  const auto expect_unseen = [&] {
    // One frame may be on its way. The next is made after now, and is applied before the third.
    EXPECT_TRUE(Eventually([&, enough = *frames + 3] {
      CoreOf(root).notifier().RequestHeartbeat();
      return *frames >= enough;
    }));
    EXPECT_EQ(replica.index(), 1);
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

// A commit gives the hot table the last value of each key, once that is durable and before the next
// commit starts. Loading ahead is a read like any other.
using Rule17 = Rig;

TEST_F(Rule17, ValueIsInMemoryOnceItIsDurableAndNoSooner) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  host("root").disk.sync.Interrupt([&] { Put(root, "k", "2"); },
                                   [&] { EXPECT_THAT(root.Get("k"), Holds("1", 1)); });
  EXPECT_THAT(root.TryGet("k"), ::testing::Optional(Holds("2", 2)));
}

TEST_F(Rule17, ValueWhoseSyncFailsNeverEntersMemory) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  host("root").disk.powered = false;
  EXPECT_THAT(root.Write(Batch().Put("k", "lost")), FailsWith(HasSubstr("power")));
  EXPECT_THAT(root.Get("k"), Holds("1", 1));
}

TEST_F(Rule17, ValueIsInMemoryBeforeItsCommitEnds) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  bool held = false;
  const internal::CommitNotifier::Subscription subscription(
      CoreOf(root).notifier(), internal::CommitNotifier::kChange,
      [&] { held = CoreOf(root).cache().table().size() == 1; });
  Put(root, "k", "2");
  EXPECT_TRUE(held);
}

TEST_F(Rule17, OnlyTheLastChangeInACommitReachesMemory) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  network_.SetHold("replica", 0);
  Put(root, "k", "1");
  Delete(root, "k");
  network_.SetHold("replica", 2);
  Reach(replica, 2);
  ASSERT_EQ(Must(replica.Stats()).commits, 1);
  EXPECT_THAT(replica.Get("k"), IsAbsent());
  EXPECT_EQ(Must(replica.Stats()).memory_keys, 0);
}

TEST_F(Rule17, LoaderThatACommitOvertakesPutsNothingBack) {
  Store& root = OpenRoot();
  Must(root.Write(Batch().Put("changed", "1").Put("deleted", "1").Put("kept", "1")));
  Must(root.Compact());
  Chill(root);
  host("root").disk.table_read.Interrupt(
      [&] { Must(internal::TableLoader(CoreOf(root)).LoadPrefix("", internal::Demand::kNone)); },
      [&] {
        Must(root.Write(Batch().Put("changed", "2").Delete("deleted")));
        Chill(root);
      });
  EXPECT_EQ(Must(root.Stats()).memory_keys, 2);
  EXPECT_THAT(root.Get("changed"), Holds("2", 2));
  EXPECT_THAT(root.Get("deleted"), IsAbsent());
}

TEST_F(Rule17, LoaderFillsNoTableOfDataThatTurnsOutIncomplete) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  Must(root.Compact());
  Chill(root);
  host("root").disk.table_read.Interrupt(
      [&] {
        internal::TableLoader(CoreOf(root)).LoadPrefix("", internal::Demand::kNone).IgnoreError();
      },
      [&] {
        DatabaseOf(root)
            ->engine()
            .health()
            .NoteIncomplete(absl::DataLossError("a key is lost"))
            .IgnoreError();
        CoreOf(root).db().ReportDamage();
      });
  EXPECT_THAT(root.Get("a"), StatusIs(StatusCode::kDataLoss));
}

TEST_F(Rule17, CommitFillsNoTableThatMustNotAnswer) {
  Store& root = OpenRoot();
  Must(CoreOf(root).db().BetweenCommits([&](internal::Database& /*database*/) {
    CoreOf(root).cache().Distrust();
    return absl::OkStatus();
  }));
  Put(root, "k", "1");
  EXPECT_FALSE(IsHot(root, "k"));
}

// A read at an index takes an item only if that is no newer, and "absent" only from a filter that
// is no newer, both of the same data. A snapshot reads its index from its own meta record.
using Rule18 = Rig;

TEST_F(Rule18, ThePastKeepsAKeyThatTheFilterHasShed) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
  Delete(root, "a");
  RebuildFilter(root);
  ASSERT_TRUE(CoreOf(root).cache().Excludes(internal::Hash("a")));
  EXPECT_THAT(snapshot->Get("a"), Holds("1", 1));
  EXPECT_THAT(ViaMultiGet(*snapshot, "a"), Holds("1", 1));
  EXPECT_THAT(root.GetAt("a", 1), Holds("1", 1));
}

TEST_F(Rule18, ThePastTakesNoLaterValueAndLeavesNoEarlierOne) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
  Must(root.Write(Batch().Put("a", "2").Put("b", "2")));
  for (const bool hot : {true, false}) {
    if (!hot) Chill(root);
    ASSERT_EQ(IsHot(root, "a"), hot);
    EXPECT_THAT(snapshot->Get("a"), Holds("1", 1));
    EXPECT_THAT(ViaMultiGet(*snapshot, "a"), Holds("1", 1));
    EXPECT_THAT(root.GetAt("a", 1), Holds("1", 1));
    EXPECT_THAT(snapshot->Get("b"), IsAbsent());
    EXPECT_THAT(root.GetAt("b", 1), IsAbsent());
    EXPECT_THAT(root.Get("a"), Holds("2", 2));
  }
}

TEST_F(Rule18, SnapshotOfAnUnannouncedCommitHasItsIndex) {
  Store& root = OpenRoot();
  WhileUnannounced(root, Batch().Put("a", "1"), [&] {
    const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
    EXPECT_THAT(snapshot->Get("a"), Holds("1", 1));
    EXPECT_EQ(snapshot->index(), 1);
    EXPECT_THAT(root.GetAt("a", 1), Holds("1", 1));
  });
}

// A replica with a write at index 2 that the next generation lacks. That one has its own.
class Rule18AfterAPromote : public Rig {
 protected:
  Rule18AfterAPromote() {
    Store& root = OpenRoot();
    Reach(OpenReplica("heir"), Must(root.Write(Batch().Put("first", Large('1')))));
    network_.SetHold("heir", 1);
    replica_ = &OpenReplica();
    Reach(*replica_, Must(root.Write(Batch().Put("changed", "old").Put("lost", "old"))));
    network_.SetConnected("replica", false);
    Must(Promote("heir").Write(Batch().Put("changed", "new").Put("first", "new")));
  }

  void Resync() {
    network_.SetConnected("replica", true);
    EXPECT_TRUE(host("replica").Logs("loaded a snapshot at index 2"));
    AwaitLoaded(*replica_);
    ASSERT_THAT(replica_->TryGet("changed"), ::testing::Optional(Holds("new", 2)));
  }

  Replica* replica_ = nullptr;
};

TEST_F(Rule18AfterAPromote, SnapshotTakesNothingFromTheMemoryOfOtherData) {
  const std::unique_ptr<Snapshot> snapshot = Must(replica_->GetSnapshot());
  Resync();
  for (const char* key : {"changed", "lost"}) {
    EXPECT_THAT(snapshot->Get(key), Holds("old", 2));
    EXPECT_THAT(ViaMultiGet(*snapshot, key), Holds("old", 2));
  }
  EXPECT_THAT(replica_->Get("lost"), IsAbsent());
}

TEST_F(Rule18AfterAPromote, MultiGetThatAResyncOverlapsShowsOneHistory) {
  Entries read;
  AfterLargeHit([&] { read = Must(replica_->MultiGet({"first", "changed"})); }, [&] { Resync(); });
  EXPECT_THAT(read.entries, ElementsAre(Entry{"new", 2}, Entry{"new", 2}));
}

// The index that an answer reports is never below one that an earlier answer showed.
using Rule19 = Rig;

TEST_F(Rule19, AnswersFromMemoryReportACommitThatTheDiskHasShown) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  // The node also drops its shared view twice a second, which could hide a fault from one round.
  for (Index index = 2; index < 6; ++index) {
    const std::string value = std::to_string(index);
    Must(root.GetSnapshot());
    WhileUnannounced(root, Batch().Put("b", value), [&] {
      EXPECT_THAT(root.Get("b"), Holds(value, index));
      EXPECT_EQ(Must(root.MultiGet({"a", "none"})).index, index);
      EXPECT_EQ(Must(internal::ReadFirst(CoreOf(root), {"none", "a"}, {})).index, index);
      EXPECT_EQ(Must(root.GetSnapshot())->index(), index);
    });
  }
}

TEST_F(Rule19, ViewTakenDuringACommitIsNotSharedAfterIt) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  // Upkeep drops the shared view now and then, which would hide the fault from a single round.
  for (Index index = 1; index <= 5; ++index) {
    host("root").disk.sync.Interrupt([&] { Put(root, "b", std::to_string(index)); },
                                     [&] {
                                       EXPECT_EQ(Must(root.GetSnapshot())->index(), index);
                                       EXPECT_EQ(Must(root.MultiGet({"a"})).index, index);
                                     });
    EXPECT_EQ(Must(root.GetSnapshot())->index(), index + 1);
  }
}

}  // namespace
}  // namespace qs::test
