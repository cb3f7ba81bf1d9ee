// Watchers: every change exactly once, or an explicit reset.
#include <future>

#include "tests/api/common.h"

namespace qs::test {
namespace {

class WatchTest : public ::testing::Test {
 protected:
  // Where a watcher of `node` stands now.
  static Cursor Now(Node& node) {
    Mirror mirror(node);
    mirror.CatchUp(node);
    return mirror.cursor();
  }

  std::unique_ptr<Cluster> cluster_ = Must(Cluster::Create({.retention = {.log_age = Hours(2)}}));
  Store& root_ = cluster_->root();
};

TEST_F(WatchTest, AnEmptyDatabaseIsSyncedAtOnce) {
  const WatchEvent event = Must(Must(root_.Watch())->Next(kPatience));
  EXPECT_EQ(event.kind, WatchEvent::Kind::kSynced);
  EXPECT_EQ(event.cursor.index, 0U);
  Put(root_, "k", "v");
  Mirror resumed(root_, {.after = event.cursor});
  resumed.CatchUp(root_);
  EXPECT_THAT(resumed.batches(), ElementsAre(1));
}

TEST_F(WatchTest, LargeContentsComeInPartsAtOneIndex) {
  const Contents before = Fill(root_, "k", 2000, 4 * kKiB);
  const Index index = root_.index();
  const auto watcher = Must(root_.Watch());
  Contents seen;
  int parts = 0;
  WatchEvent event = Must(watcher->Next(kPatience));
  for (; event.kind == WatchEvent::Kind::kContents; event = Must(watcher->Next(kPatience))) {
    EXPECT_EQ(watcher->cursor(), std::nullopt);
    for (const Change& change : event.changes) seen[change.key] = change.entry.value();
    Put(root_, Key("k", 1999), std::to_string(++parts));
  }
  EXPECT_GT(parts, 1);
  EXPECT_EQ(seen, before);
  EXPECT_EQ(event.kind, WatchEvent::Kind::kSynced);
  EXPECT_EQ(event.cursor.index, index);
  EXPECT_THAT(Must(watcher->Next(kPatience)).changes,
              ElementsAre(Change{Key("k", 1999), Entry{"1", index + 1}}));
}

TEST_F(WatchTest, OnlyRealChangesUnderThePrefixAreReportedButTheCursorMovesOn) {
  Put(root_, "w/k", "v");
  Mirror mirror(root_, {.prefix = "w/"});
  mirror.CatchUp(root_);
  Put(root_, "w/k", "v");
  Delete(root_, "w/never");
  Put(root_, "w", "outside");
  const Index claimed = Must(root_.Write(Batch().RequireIndex("w/k", 1).Put("w/k", "v")));
  Put(root_, "w0", "outside");
  mirror.CatchUp(root_);
  EXPECT_THAT(mirror.batches(), ElementsAre(claimed));
  EXPECT_EQ(mirror.cursor().index, root_.index());
}

TEST_F(WatchTest, ACursorIsValidOnEveryNode) {
  Node* const nodes[] = {&root_, Must(cluster_->AddReplica()), Must(cluster_->AddProxy()),
                         Must(cluster_->AddProxy())};
  Must(root_.Write(Batch().Put("a", "1").Put("b", "1")));
  const Contents saved = Must(ScanAll(root_));
  const Cursor cursor = Now(root_);
  Put(root_, "a", "2");
  Delete(root_, "b");
  Put(root_, "a", Text(32 * kKiB, 3));
  ASSERT_OK(cluster_->Settle());
  ASSERT_OK(cluster_->EvictAll(static_cast<Proxy&>(*nodes[3])));
  for (Node* node : nodes) {
    Mirror mirror(*node, {.after = cursor}, saved);
    mirror.CatchUp(root_);
    EXPECT_THAT(mirror.batches(), ElementsAre(2, 3, 4));
    EXPECT_EQ(mirror.contents(), Must(ScanAll(root_)));
    EXPECT_EQ(mirror.cursor(), Now(root_));
  }
}

TEST_F(WatchTest, ACursorAheadOfTheNodeWaitsForIt) {
  Replica& replica = *Must(cluster_->AddReplica());
  cluster_->HoldAt(replica, 1);
  for (int i = 0; i < 3; ++i) Put(root_, "k", Key("v", i));
  ASSERT_OK(cluster_->Settle());
  const auto watcher = Must(replica.Watch({.after = Now(root_)}));
  EXPECT_THAT(watcher->Next(kBriefly), StatusIs(kDeadlineExceeded));
  Put(root_, "k", "next");
  cluster_->Release(replica);
  EXPECT_THAT(Must(watcher->Next(kPatience)).changes, ElementsAre(Change{"k", Entry{"next", 4}}));
}

TEST_F(WatchTest, AtTheTrimPointACursorResumesAndOneBeforeItResets) {
  std::vector<Cursor> cursors = {Now(root_)};
  std::vector<Contents> states = {{}};
  for (int i = 1; i <= 6; ++i) {
    Must(root_.Write(Batch().Put(Key("k", i), "v").Delete(Key("k", i - 1))));
    cursors.push_back(Now(root_));
    states.push_back(Must(ScanAll(root_)));
    if (i == 3) Must(cluster_->AdvanceTime(Minutes(90)));
  }
  ASSERT_OK(cluster_->AdvanceTime(Minutes(60)));
  ASSERT_EQ(StatsOf(root_).log_first_index, 4U);
  for (Index after = 0; after <= 6; ++after) {
    SCOPED_TRACE(after);
    Mirror mirror(root_, {.after = cursors[after]}, states[after]);
    mirror.CatchUp(root_);
    EXPECT_EQ(mirror.resets(), after < 3 ? 1 : 0);
    EXPECT_EQ(mirror.batches().size(), after < 3 ? 0 : 6 - after);
    EXPECT_EQ(mirror.contents(), states.back());
  }
}

TEST_F(WatchTest, ACursorOfAnotherDatabaseResets) {
  const auto other = Must(Cluster::Create());
  Put(other->root(), "theirs", "v");
  Put(root_, "ours", "v");
  Put(root_, "more", "v");
  Mirror mirror(root_, {.after = Now(other->root())}, Must(ScanAll(other->root())));
  mirror.CatchUp(root_);
  EXPECT_EQ(mirror.resets(), 1);
  EXPECT_EQ(mirror.contents(), Must(ScanAll(root_)));
}

TEST_F(WatchTest, ASlowWatcherStallsNothingAndIsResetOnceItFallsBehindTheLog) {
  Node* const nodes[] = {Must(cluster_->AddReplica()), Must(cluster_->AddProxy())};
  Put(root_, "deleted", "v");
  std::vector<Mirror> mirrors;
  for (Node* node : nodes) mirrors.emplace_back(*node).CatchUp(root_);
  Delete(root_, "deleted");
  const Contents data = Fill(root_, "k", 1000, kKiB);
  ASSERT_OK(cluster_->Settle());
  for (Node* node : nodes) EXPECT_EQ(node->index(), root_.index());
  ASSERT_OK(cluster_->AdvanceTime(Hours(3)));
  for (Mirror& mirror : mirrors) {
    mirror.CatchUp(root_);
    EXPECT_EQ(mirror.resets(), 1);
    EXPECT_EQ(mirror.contents(), data);
  }
}

TEST_F(WatchTest, AResyncResetsTheNodesWatchers) {
  Node* const nodes[] = {Must(cluster_->AddReplica()), Must(cluster_->AddProxy())};
  Put(root_, "deleted", "v");
  ASSERT_OK(cluster_->Settle());
  std::vector<Mirror> mirrors;
  for (Node* node : nodes) mirrors.emplace_back(*node).CatchUp(root_);
  cluster_->Disconnect(*nodes[0]);
  Delete(root_, "deleted");
  Put(root_, "added", "v");
  ASSERT_OK(cluster_->AdvanceTime(Hours(3)));
  cluster_->Reconnect(*nodes[0]);
  ASSERT_OK(cluster_->Settle());
  for (Mirror& mirror : mirrors) mirror.CatchUp(root_);
  const Index later = Put(root_, "later", "v");
  for (Mirror& mirror : mirrors) {
    mirror.CatchUp(root_);
    EXPECT_EQ(mirror.resets(), 1);
    EXPECT_THAT(mirror.batches(), ElementsAre(later));
    EXPECT_EQ(mirror.contents(), Must(ScanAll(root_)));
  }
}

TEST_F(WatchTest, AFailedFetchLosesNoEventAndKeysOnlyNeedsNone) {
  Proxy& proxy = *Must(cluster_->AddProxy(Valueless()));
  Put(root_, "a", "1");
  const Cursor cursor = Now(root_);
  Put(root_, "b", "2");
  ASSERT_OK(cluster_->Settle());
  cluster_->Disconnect(proxy);

  Mirror keys(proxy, {.keys_only = true});
  keys.CatchUp(root_);
  EXPECT_EQ(keys.contents(), (Contents{{"a", {"", 1}}, {"b", {"", 2}}}));
  const auto watcher = Must(proxy.Watch());
  EXPECT_FALSE(watcher->Next(kBriefly).ok());
  EXPECT_THAT(watcher->Next(kPatience), StatusIs(kUnavailable));
  EXPECT_EQ(watcher->cursor(), std::nullopt);

  cluster_->Reconnect(proxy);
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(Must(watcher->Next(kPatience)).changes,
              ElementsAre(Change{"a", Entry{"1", 1}}, Change{"b", Entry{"2", 2}}));
  Mirror changes(root_, {.after = cursor, .keys_only = true});
  changes.CatchUp(root_);
  EXPECT_EQ(changes.contents(), (Contents{{"b", {"", 2}}}));
}

TEST(WatchOverSockets, StartedBeforeTheNodeIsReadyItWaitsForTheContents) {
  Deployment deployment;
  Put(*deployment.root(), "k", "v");
  deployment.root().StopServing();
  ReplicaHost& replica = deployment.LaunchReplica();
  const auto watcher = Must(replica->Watch());
  EXPECT_THAT(watcher->Next(kBriefly), StatusIs(kDeadlineExceeded));
  deployment.root().StartServing();
  EXPECT_THAT(Must(watcher->Next(kPatience)).changes, ElementsAre(Change{"k", Entry{"v", 1}}));
}

TEST(WatchOverSockets, AClientsWatcherMissesNothingAcrossRestartsAndCuts) {
  constexpr Index kWrites = 200;
  Deployment deployment;
  RootHost& root = deployment.root();
  ReplicaHost& replica = deployment.AddReplica();
  Forwarder link(replica.port());
  const auto client = deployment.Connect(link.address());
  Mirror mirror(*client);
  mirror.CatchUp(*root);

  std::vector<Index> all;
  for (int i = 1; all.size() < kWrites; ++i) {
    all.push_back(Must(root->Write(Batch().Put(Key("k", i), "v").Delete(Key("k", i - 7)))));
    if (i == 30) replica.Restart();
    if (i == 80) link.Cut();
    if (i == 90) link.Restore();
    if (i == 130) root.Restart();
    if (i % 50 == 0) mirror.CatchUp(*root);
  }
  EXPECT_EQ(mirror.resets(), 0);
  EXPECT_EQ(mirror.batches(), all);
  EXPECT_EQ(mirror.contents(), Must(ScanAll(*root)));
}

TEST(WatchOverSockets, AClientsWatcherCutAmidTheContentsEndsEqualToAScan) {
  Deployment deployment;
  RootHost& root = deployment.root();
  Fill(*root, "k", 600, 32 * kKiB);
  Forwarder link(root.port());
  link.FreezeAfter(3 * kMiB);
  const auto client = deployment.Connect(link.address());
  Mirror mirror(*client);
  auto following = std::async(std::launch::async, [&] { mirror.CatchUp(*root); });
  ASSERT_TRUE(Eventually([&] { return link.frozen(); }));
  Delete(*root, Key("k", 0));
  link.Cut();
  link.Restore();
  following.get();
  mirror.CatchUp(*root);
  EXPECT_EQ(mirror.contents(), Must(ScanAll(*root)));
}

TEST_F(WatchTest, ContentsThatCannotBeHadAreAnErrorAndNotAnEndlessReset) {
  const Index first = Put(root_, "k", "1");
  Proxy& proxy = *Must(cluster_->AddProxy(Valueless()));
  cluster_->HoldAt(proxy, first);
  Put(root_, "k", "2");
  ASSERT_OK(cluster_->AdvanceTime(Hours(3)));
  const auto watcher = Must(proxy.Watch());
  EXPECT_THAT(watcher->Next(kPatience), StatusIs(kOutOfRange, HasSubstr("too old")));

  cluster_->Release(proxy);
  ASSERT_OK(cluster_->Settle());
  EXPECT_EQ(Must(watcher->Next(kPatience)).kind, WatchEvent::Kind::kReset);
  EXPECT_THAT(Must(watcher->Next(kPatience)).changes, ElementsAre(Change{"k", Entry{"2", 2}}));
}

}  // namespace
}  // namespace qs::test
