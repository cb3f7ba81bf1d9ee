// The rules that keep followers and their caches right, each with its race forced.
// scripts/break-rules.sh shows that every one of these suites can fail.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "qs/recovery.h"
#include "qs/v1/replication.pb.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;

// Whether every other thread of this process is blocked, so that all work which can run has run.
bool OtherThreadsAreBlocked() {
  // A thread may wake one that was already looked at, which the second pass finds.
  for (int pass = 0; pass < 2; ++pass) {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string stat;
      if (task.path().filename() == std::to_string(gettid())) continue;
      if (!std::getline(std::ifstream(task.path() / "stat"), stat)) continue;  // It has ended.
      if (stat.substr(stat.rfind(')'), 3) != ") S") return false;
    }
  }
  return true;
}

// A root and a proxy that has evicted k@1.
class Evicted : public Rig {
 protected:
  Evicted() {
    Reach(proxy_, Put(root_, "k", "1"));
    EvictAll(proxy_);
  }

  Store& root_ = OpenRoot();
  Proxy& proxy_ = OpenProxy();
};

// A fetched value is stored only if the record still has its index and checksum, checked
// atomically with applying the log.
using Rule6 = Evicted;

TEST_F(Rule6, FetchThatAWriteOvertakesIsNotStored) {
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_THAT(proxy_.Get("k", kPatient), Holds("1", 1)); },
      [&] { Reach(proxy_, Put(root_, "k", "2")); });
  StoreFetched(proxy_);
  Chill(proxy_);
  EXPECT_THAT(proxy_.Get("k"), Holds("2", 2));
}

TEST_F(Rule6, FetchThatADeleteOvertakesIsNotStored) {
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_THAT(proxy_.Get("k", kPatient), Holds("1", 1)); },
      [&] { Reach(proxy_, Delete(root_, "k")); });
  StoreFetched(proxy_);
  EXPECT_THAT(Must(proxy_.GetSnapshot())->Get("k"), IsAbsent());
  EXPECT_TRUE(Must(DatabaseOf(proxy_)->Find("k")).absent());  // The filter could hide it from Get.
}

TEST_F(Rule6, FetchThatArrivesDuringACommitIsNotStored) {
  host("proxy").disk.sync.InterruptAnyThread([&] { Reach(proxy_, Put(root_, "k", "2")); },
                                             [&] {
                                               EXPECT_THAT(proxy_.Get("k", kPatient),
                                                           Holds("1", 1));
                                               EXPECT_TRUE(Eventually(OtherThreadsAreBlocked));
                                             });
  StoreFetched(proxy_);
  Chill(proxy_);  // Or the hot table would answer, and hide what is on disk.
  EXPECT_THAT(proxy_.Get("k"), Holds("2", 2));
}

// Misses share a fetch only for the same key, index and checksum.
using Rule7 = Evicted;

TEST_F(Rule7, MissOfANewerVersionHasItsOwnFetch) {
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_THAT(proxy_.Get("k", kPatient), Holds("1", 1)); },
      [&] {
        Reach(proxy_, Put(root_, "k", "2"));
        EvictAll(proxy_);
        EXPECT_THAT(proxy_.Get("k"), Holds("2", 2));
      });
  EXPECT_EQ(Must(proxy_.Stats()).fetched_keys, 2);
}

TEST_F(Rule7, MissOfTheSameVersionJoins) {
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_THAT(proxy_.Get("k", kPatient), Holds("1", 1)); },
      [&] {
        // A miss starts or joins a fetch before it waits, so the length of the wait is immaterial.
        EXPECT_THAT(proxy_.Get("k", {.timeout = absl::Milliseconds(1)}),
                    StatusIs(StatusCode::kDeadlineExceeded));
        EXPECT_EQ(Must(proxy_.Stats()).replicas.at(0).calls, 1);
      });
  EXPECT_EQ(Must(proxy_.Stats()).fetched_keys, 1);
}

// A replica at index 1 whose root has gone on to 2 and trimmed its log.
class Stranded : public Rig {
 protected:
  Stranded() {
    Reach(replica_, Must(root_.Write(Batch().Put("changed", "1").Put("deleted", "1"))));
    network_.SetConnected("replica", false);  // A live stream would hold the log.
    EXPECT_TRUE(Eventually([&] { return Must(root_.Stats()).children == 0; }));
    Must(root_.Write(Batch().Put("changed", "2").Delete("deleted").Put("added", "2")));
    Expire(root_);
    EXPECT_EQ(Must(root_.Stats()).log_first_index, 3);
    Must(replica_.Compact());  // Or its own expiry would come later, with a sync that trips a hook.
    network_.SetHold("replica", 1);
    network_.SetConnected("replica", true);
  }

  void Resync() {
    network_.SetHold("replica", 2);
    Reach(replica_, 2);
    EXPECT_TRUE(host("replica").Logs("loaded a snapshot at index 2"));
    AwaitLoaded(replica_);
  }

  void ExpectNewState() {
    EXPECT_THAT(replica_.Get("changed"), Holds("2", 2));
    EXPECT_THAT(replica_.Get("deleted"), IsAbsent());
    EXPECT_THAT(replica_.Get("added"), Holds("2", 2));
  }

  Store& root_ = OpenRoot();
  Replica& replica_ = OpenReplica();
};

// A resync replaces data, filter and hot table in one step, sets the horizon to its index, cancels
// rebuilds and bars earlier reads from filling any cache. It never lowers the index within a
// generation.
using Rule12 = Stranded;

TEST_F(Rule12, OldStateIsServedUntilAllOfItIsReplaced) {
  host("replica").disk.sync.InterruptAnyThread([&] { Resync(); },
                                               [&] {
                                                 EXPECT_THAT(replica_.Get("changed"), Holds("1"));
                                                 EXPECT_THAT(replica_.Get("deleted"), Holds("1"));
                                                 EXPECT_THAT(replica_.Get("added"), IsAbsent());
                                                 EXPECT_TRUE(IsHot(replica_, "changed"));
                                               });
  ExpectNewState();
}

TEST_F(Rule12, HistoryStartsAtTheSnapshot) {
  Resync();
  EXPECT_THAT(replica_.GetAt("changed", 1), StatusIs(StatusCode::kOutOfRange));
  EXPECT_THAT(replica_.GetAt("deleted", 1), StatusIs(StatusCode::kOutOfRange));
  EXPECT_THAT(replica_.GetAt("deleted", 2), IsAbsent());
}

TEST_F(Rule12, EarlierReadDoesNotFillTheHotTable) {
  Chill(replica_);
  host("replica").access.Interrupt([&] { EXPECT_THAT(replica_.Get("deleted"), Holds("1")); },
                                   [&] { Resync(); });
  EXPECT_EQ(Must(replica_.Stats()).memory_keys, 2);  // The filter would hide a third from Get.
  ExpectNewState();
}

TEST_F(Rule12, RebuildOfTheOldKeysIsCancelled) {
  Must(replica_.Compact());
  Must(replica_.GetSnapshot());  // With the head cached, the first table read is the scan's.
  host("replica").disk.table_read.Interrupt([&] { RebuildFilter(replica_); }, [&] { Resync(); });
  ExpectNewState();
}

TEST_F(Rule12, SnapshotBehindTheNodeIsRefused) {
  Replica& ahead = OpenReplica("ahead");
  ASSERT_EQ(ahead.index(), 2);
  host("ahead").EditFrames([](const v1::FollowRequest& request, v1::Frame& /*frame*/) {
    return request.snapshot() ? absl::OkStatus() : absl::OutOfRangeError("ask for a snapshot");
  });
  Replica& moved = OpenReplica("ahead", {"replica"});
  EXPECT_TRUE(host("ahead").Logs("snapshot is at index 1, behind"));
  EXPECT_THAT(moved.Get("changed"), Holds("2", 2));
}

// As when recovery from a full disk finds that a failed commit is there after all.
TEST_F(Rule12, SnapshotThatTheNodePassesDuringTheCopyIsRefused) {
  Replica& node = OpenReplica("ahead");
  const std::shared_ptr<internal::Database> copy = Must(CoreOf(node).db().NewDatabase());
  Must(copy->SetLineage(*DatabaseOf(node)->lineage()));
  internal::Engine::WriteSet nothing(copy->engine());
  Must(copy->Write(nothing, {.index = node.index(), .ready = true}));

  const Index index = Put(root_, "changed", "3");
  Reach(node, index);
  EXPECT_THAT(CoreOf(node).db().Replace(copy, nullptr), StatusIs(StatusCode::kUnavailable));
  EXPECT_THAT(node.Get("changed"), Holds("3", index));
}

// The same key at the same index, with another value: only the checksum and epoch differ.
class Rewritten : public Rig {
 protected:
  Rewritten() {
    OpenReplica();
    Close("replica");
    Reach(proxy_, Put(*root_, "k", "lost"));
    EvictAll(proxy_);
  }

  void Rewrite() {
    network_.SetConnected("proxy", false);
    root_ = &Promote("replica");
    Put(*root_, "k", "kept");
    network_.SetConnected("proxy", true);
    EXPECT_TRUE(Eventually([&] { return proxy_.position().generation == 2; }));
    EvictAll(proxy_);
  }

  Store* root_ = &OpenRoot();
  Proxy& proxy_ = OpenProxy();
};
using Rule7AfterPromote = Rewritten;
using Rule12AfterPromote = Rewritten;

TEST_F(Rule7AfterPromote, MissOfTheSameIndexHasItsOwnFetch) {
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_THAT(proxy_.Get("k", kPatient), Holds("lost", 1)); },
      [&] {
        Rewrite();
        EXPECT_THAT(proxy_.Get("k"), Holds("kept", 1));
      });
}

TEST_F(Rule12AfterPromote, EarlierFetchFillsNoCache) {
  host("proxy").reply.InterruptAnyThread(
      [&] { EXPECT_THAT(proxy_.Get("k", kPatient), Holds("lost", 1)); }, [&] { Rewrite(); });
  StoreFetched(proxy_);
  EXPECT_THAT(proxy_.Get("k", kPatient), Holds("kept", 1));
}

// A root draws a random epoch when it first writes after opening. The list of epochs is never
// trimmed. A follower checks database id, epoch and hash for every entry and resync, and on a
// mismatch keeps its data and says why.
class Rule13 : public Rig {
 protected:
  // The replica holds k@1, of which the root's saved directory knows nothing.
  Rule13() {
    OpenRoot();
    Close("root");
    std::filesystem::copy(dir("root"), dir("saved"), std::filesystem::copy_options::recursive);
    root_ = &OpenRoot();
    replica_ = &OpenReplica();
    Reach(*replica_, Put(*root_, "k", "1"));
  }

  Store& WriteOtherHistory(const std::string& name) {
    Store& other = OpenRoot(name);
    Put(other, "k", "other 1");
    Put(other, "k", "other 2");
    return other;
  }

  void ReplaceRootWith(Store& other) {
    Close("root");
    network_.Serve("root", other);
  }

  void ExpectRefusal(const std::string& cause) {
    const auto refused = [&] {
      return Must(replica_->Stats()).upstream_error.find(cause) != std::string::npos;
    };
    EXPECT_TRUE(Eventually([&] { return refused() || replica_->index() != 1; }));
    EXPECT_THAT(replica_->Get("k"), Holds("1", 1));
  }

  Store* root_ = nullptr;
  Replica* replica_ = nullptr;
};

TEST_F(Rule13, LogOfARootThatWasPutBackIsRefused) {
  ReplaceRootWith(WriteOtherHistory("saved"));
  ExpectRefusal("forked");
}

TEST_F(Rule13, SnapshotOfARootThatWasPutBackIsRefused) {
  Store& other = WriteOtherHistory("saved");
  Expire(other);
  ReplaceRootWith(other);
  ExpectRefusal("forked");
}

TEST_F(Rule13, AnotherDatabaseIsRefusedWhateverItsGeneration) {
  WriteOtherHistory("stranger");
  Close("stranger");
  Must(qs::Promote(dir("stranger")));
  ReplaceRootWith(OpenRoot("stranger"));
  ExpectRefusal("another database");
}

TEST_F(Rule13, EntryThatFailsItsHashIsRefused) {
  host("replica").EditFrames([](const v1::FollowRequest& /*request*/, v1::Frame& frame) {
    if (frame.has_entries()) frame.mutable_entries()->mutable_data()->back() ^= 1;
    return absl::OkStatus();
  });
  Put(*root_, "k", "2");
  ExpectRefusal("damaged");
}

TEST_F(Rule13, FollowerManyEpochsBehindIsStillRecognised) {
  Close("replica");
  for (int restart = 0; restart < 3; ++restart) {
    root_ = &OpenRoot();
    Put(*root_, "k", std::to_string(2 + restart));
    Expire(*root_);
  }
  Replica& replica = OpenReplica();
  EXPECT_TRUE(Eventually(
      [&] { return replica.index() == 4 || !Must(replica.Stats()).upstream_error.empty(); }));
  Reach(replica, 4);
  EXPECT_THAT(replica.Get("k"), Holds("4", 4));
}

// A follower accepts a higher generation, resyncing if it diverged, and refuses a lower one.
class Rule14 : public Rig {
 protected:
  // The root has k@2. The heir, still at 1, has been promoted.
  Rule14() {
    Store& root = OpenRoot();
    Put(root, "k", "1");
    OpenReplica("heir");
    level_ = &OpenReplica("level");
    for (const char* name : {"heir", "level"}) network_.SetHold(name, 1);
    Put(root, "k", "deposed");
    ahead_ = &OpenReplica("ahead");
    heir_ = &Promote("heir");
    network_.SetHold("level", UINT64_MAX);
  }

  static bool Adopts(Replica& replica) {
    return Eventually([&] { return replica.position().generation == 2; });
  }

  void ExpectDeposedRootIsRefused(const Entry& held) {
    Close("heir");
    Put(OpenRoot(), "k", "deposed again");
    EXPECT_TRUE(Eventually([&] {
      return level_->index() != held.index ||
             Must(level_->Stats()).upstream_error.find("generation 1") != std::string::npos;
    }));
    EXPECT_THAT(level_->Get("k"), Holds(held.value, held.index));
    EXPECT_EQ(level_->position().generation, 2);
  }

  Store* heir_ = nullptr;
  Replica* level_ = nullptr;
  Replica* ahead_ = nullptr;
};

TEST_F(Rule14, OnlyTheFollowerThatDivergedResyncs) {
  Put(*heir_, "k", "heir");
  for (Replica* replica : {level_, ahead_}) {
    ASSERT_TRUE(Adopts(*replica));
    Reach(*replica, 2);
    EXPECT_THAT(replica->Get("k"), Holds("heir", 2));
  }
  EXPECT_TRUE(Eventually([&] { return Must(ahead_->Stats()).snapshots_loaded == 2; }));
  EXPECT_EQ(Must(level_->Stats()).snapshots_loaded, 1);
}

TEST_F(Rule14, DeposedRootIsRefusedAfterTheHeirsEntry) {
  Reach(*level_, Put(*heir_, "k", "heir"));
  ExpectDeposedRootIsRefused({"heir", 2});
}

// Here the deposed root's next entry has the right index and hash.
TEST_F(Rule14, DeposedRootIsRefusedBeforeTheHeirHasWritten) {
  ASSERT_TRUE(Adopts(*level_));
  ExpectDeposedRootIsRefused({"1", 1});
}

// Eviction removes a value, never its key. Empty, evicted and absent are three things.
using Rule15 = Evicted;

TEST_F(Rule15, EmptyEvictedAndAbsentDifferWithoutANetwork) {
  Reach(proxy_, Put(root_, "empty", ""));
  network_.SetConnected("proxy", false);
  EXPECT_THAT(proxy_.Get("empty"), Holds("", 2));
  EXPECT_THAT(proxy_.Get("k"), StatusIs(StatusCode::kUnavailable));
  EXPECT_THAT(proxy_.Get("absent"), IsAbsent());
  EXPECT_THAT(Must(ScanAll(proxy_, {.keys_only = true})),
              ElementsAre(::testing::Key("empty"), ::testing::Key("k")));
}

TEST_F(Rule15, EvictedValuesComeBackAfterARebuildAndARestart) {
  Reach(proxy_, Put(root_, "empty", ""));
  EvictAll(proxy_);
  Must(proxy_.Compact());
  Proxy& restarted = OpenProxy();
  EXPECT_THAT(restarted.Get("k", kPatient), Holds("1", 1));
  EXPECT_THAT(restarted.Get("empty", kPatient), Holds("", 2));
  EXPECT_EQ(Must(restarted.Stats()).fetched_keys, 2);
}

TEST_F(Rule15, EvictionDuringAReadLeavesItsAnswerWhole) {
  Reach(proxy_, Must(root_.Write(Batch().Put("a", "2").Put("b", "2"))));
  Entries read;
  host("proxy").access.Interrupt(
      [&] {
        read = Must(proxy_.MultiGet({"a", "b"}, kPatient));
      },
      [&] { EvictAll(proxy_); });
  EXPECT_THAT(read.entries, ElementsAre(Entry{"2", 2}, Entry{"2", 2}));
}

}  // namespace
}  // namespace qs::test
