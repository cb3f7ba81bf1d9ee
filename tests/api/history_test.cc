// The past: GetAt, a key's history, differences, revert, and how all of it expires.
#include "tests/api/common.h"

namespace qs::test {
namespace {

absl::StatusOr<std::vector<Difference>> Differences(Reader& reader, Index from, Index to) {
  std::vector<Difference> all;
  const absl::Status status =
      reader.Diff(from, to, [&](Difference d) { all.push_back(std::move(d)); });
  if (!status.ok()) return status;
  return all;
}

class HistoryTest : public ::testing::Test {
 protected:
  explicit HistoryTest(const RetentionOptions& retention = {})
      : cluster_(Must(Cluster::Create({.retention = retention}))) {}

  std::unique_ptr<Cluster> cluster_;
  Store& root_ = cluster_->root();
};

TEST_F(HistoryTest, GetAtFindsTheVersionThatSpansTheIndex) {
  Replica& replica = *Must(cluster_->AddReplica());
  for (int index = 1; index <= 12; ++index) {
    Batch batch;
    // Neighbours that a history key could be confused with.
    batch.Put(std::string("H\0", 2), Key("v", index)).Put("G", Key("v", index));
    if (index == 4 || index == 8 || index == 12) batch.Put("H", "at " + std::to_string(index));
    if (index == 10) batch.Delete("H");
    Must(root_.Write(batch));
  }
  ASSERT_OK(cluster_->Settle());

  const Index written_at[] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 0, 0, 12};
  for (Node* node : std::initializer_list<Node*>{&root_, &replica}) {
    for (Index at = 0; at <= 12; ++at) {
      const Index index = written_at[at];
      const Entry entry = {"at " + std::to_string(index), index};
      EXPECT_EQ(Must(node->GetAt("H", at)), index == 0 ? std::nullopt : std::optional(entry)) << at;
    }
    EXPECT_THAT(node->GetAt("H", 13), StatusIs(kOutOfRange));
    EXPECT_THAT(Must(node->History("H")).versions,
                ElementsAre(Version{12, "at 12"}, Version{10, std::nullopt}, Version{8, "at 8"},
                            Version{4, "at 4"}));
  }
}

TEST_F(HistoryTest, AKeysHistoryListsItsRealChangesNewestFirst) {
  const std::string large = Text(32 * kKiB, 1);
  Put(root_, "k", large);
  Put(root_, "k", large);
  Put(root_, "k", "");
  Delete(root_, "k");
  Delete(root_, "k");
  const std::vector<Version> all = {{4, std::nullopt}, {3, ""}, {1, large}};
  EXPECT_EQ(Must(root_.History("k")).versions, all);
  EXPECT_EQ(Must(root_.History("k", 9)).versions, all);
  EXPECT_THAT(Must(root_.History("k", 1)).versions, ElementsAre(all[0]));
  EXPECT_THAT(Must(root_.History("k", 2)).versions, ElementsAre(all[0], all[1]));
  EXPECT_THAT(Must(root_.History("never")).versions, IsEmpty());
}

TEST_F(HistoryTest, DiffReportsKeysWhoseValuesDiffer) {
  Must(root_.Write(Batch().Put("changed", "a").Put("deleted", "a").Put("restored", "a")));
  Must(root_.Write(Batch().Put("changed", "b").Put("fleeting", "b").Put("restored", "b")));
  Must(root_.Write(Batch().Delete("deleted").Delete("fleeting").Put("restored", "a")));
  Put(root_, "added", "");
  const Entry a = {"a", 1};
  const Entry b = {"b", 2};
  const struct {
    Index from;
    Index to;
    std::vector<Difference> want;
  } cases[] = {
      {0, 1, {{"changed", {}, a}, {"deleted", {}, a}, {"restored", {}, a}}},
      {1, 2, {{"changed", a, b}, {"fleeting", {}, b}, {"restored", a, b}}},
      {1, 4, {{"added", {}, Entry{"", 4}}, {"changed", a, b}, {"deleted", a, {}}}},
      {2, 2, {}},
  };
  for (const auto& c : cases) {
    EXPECT_EQ(Must(Differences(root_, c.from, c.to)), c.want) << c.from << " to " << c.to;
  }
  EXPECT_THAT(Differences(root_, 1, 5), StatusIs(kOutOfRange));
}

TEST_F(HistoryTest, ADigestOfThePastIsWhatItWasThen) {
  std::vector<Digest> digests = {Must(root_.GetDigest())};
  for (const Batch& batch : {Batch().Put("a", "1").Put("b", Text(9000, 1)), Batch().Put("a", "2"),
                             Batch().Delete("b"), Batch().Put("a", "1")}) {
    Must(root_.Write(batch));
    digests.push_back(Must(root_.GetDigest()));
    EXPECT_NE(digests.back().hash, digests[digests.size() - 2].hash);
  }
  for (Index at = 0; at < digests.size(); ++at) EXPECT_EQ(Must(root_.GetDigest(at)), digests[at]);
  EXPECT_THAT(root_.GetDigest(digests.size()), StatusIs(kOutOfRange));
}

TEST(Revert, UndoesARangeWithOneNewWrite) {
  Deployment deployment;
  Store& root = *deployment.root();
  ProxyHost& proxy = deployment.AddProxy();
  const std::string large = Text(32 * kKiB, 1);
  Must(root.Write(Batch().Put("changed", "a").Put("deleted", large).Put("same", "a")));
  Must(root.Write(Batch().Put("changed", "b").Put("added", "b").Put("same", "a")));
  Must(root.Write(Batch().Put("changed", "c").Delete("deleted")));
  Must(root.Write(Batch().Put("later", "d").Put("same", "d")));

  EXPECT_THAT(deployment.Connect(deployment.root().address())->Revert(2, 3), IsOkAndHolds(5U));
  deployment.CatchUp(*proxy);
  const Contents want = {
      {"changed", {"a", 5}}, {"deleted", {large, 5}}, {"later", {"d", 4}}, {"same", {"d", 4}}};
  EXPECT_EQ(Must(ScanAll(*proxy)), want);
  EXPECT_THAT(root.GetAt("changed", 4), Holds("c", 3));

  EXPECT_THAT(root.Revert(5, 5), IsOkAndHolds(6U));
  EXPECT_THAT(Differences(root, 4, 6), IsOkAndHolds(IsEmpty()));
}

TEST_F(HistoryTest, RevertRefusesKeysChangedSinceAndBadRanges) {
  Must(root_.Write(Batch().Put("overwritten", "a").Put("untouched", "a")));
  Put(root_, "removed", "a");
  Put(root_, "recreated", "a");
  Delete(root_, "recreated");
  Must(root_.Write(Batch().Put("overwritten", "b").Delete("removed").Put("recreated", "b")));

  EXPECT_THAT(root_.Revert(1, 1), StatusIs(kAborted, HasSubstr("overwritten")));
  EXPECT_THAT(root_.Revert(2, 2), StatusIs(kAborted, HasSubstr("removed")));
  EXPECT_THAT(root_.Revert(4, 4), StatusIs(kAborted, HasSubstr("recreated")));
  EXPECT_THAT(root_.Revert(0, 1), StatusIs(kInvalidArgument));
  EXPECT_THAT(root_.Revert(3, 2), StatusIs(kInvalidArgument));
  EXPECT_THAT(root_.Revert(5, 6), StatusIs(kOutOfRange));
  EXPECT_EQ(root_.index(), 5U);
  EXPECT_THAT(root_.Get("untouched"), Holds("a", 1));
}

TEST_F(HistoryTest, AVersionExpiresTwoHoursAfterItWasReplaced) {
  Replica& replica = *Must(cluster_->AddReplica());
  Must(root_.Write(Batch().Put("changed", "old").Put("deleted", "old").Put("current", "old")));
  ASSERT_OK(cluster_->AdvanceTime(Hours(5)));
  Must(root_.Write(Batch().Put("changed", "new").Delete("deleted")));
  ASSERT_OK(cluster_->Settle());
  Node* const nodes[] = {&root_, &replica};

  ASSERT_OK(cluster_->AdvanceTime(Minutes(115)));
  for (Node* node : nodes) {
    ASSERT_OK(node->Compact());
    EXPECT_THAT(node->GetAt("changed", 1), Holds("old", 1));
    EXPECT_THAT(node->GetAt("deleted", 1), Holds("old", 1));
  }

  ASSERT_OK(cluster_->AdvanceTime(Minutes(10)));
  for (Node* node : nodes) {
    EXPECT_EQ(StatsOf(*node).history_horizon, 2U);
    ASSERT_OK(node->Compact());
    EXPECT_THAT(node->GetAt("changed", 1), StatusIs(kOutOfRange));
    EXPECT_THAT(node->GetAt("deleted", 1), StatusIs(kOutOfRange));
    EXPECT_THAT(node->GetAt("deleted", 2), IsAbsent());
    EXPECT_THAT(node->GetAt("current", 1), Holds("old", 1));
    EXPECT_THAT(node->GetDigest(1), StatusIs(kOutOfRange));
    EXPECT_THAT(Differences(*node, 1, 2), StatusIs(kOutOfRange));
    const KeyHistory history = Must(node->History("changed"));
    EXPECT_THAT(history.versions, ElementsAre(Version{2, "new"}));
    EXPECT_EQ(history.horizon, 2U);
  }
  EXPECT_THAT(root_.Revert(2, 2), StatusIs(kOutOfRange));
}

TEST_F(HistoryTest, SnapshotsAndScansOutliveExpiry) {
  const Contents before = Fill(root_, "k", 500, kKiB);
  const auto snapshot = Must(root_.GetSnapshot());
  const auto scanner = Must(root_.Scan());
  Fill(root_, "k", 500, kKiB, 1000);
  ASSERT_OK(cluster_->AdvanceTime(Hours(3)));
  ASSERT_OK(root_.Compact());
  EXPECT_EQ(Must(Drain(*scanner)), before);
  EXPECT_EQ(Must(Drain(*Must(snapshot->Scan()))), before);
}

TEST_F(HistoryTest, AProxysSnapshotIsTooOldOnceTheReplicasHistoryHasExpired) {
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy(Valueless()));
  Must(root_.Write(Batch().Put("changed", "old").Put("same", "old")));
  ASSERT_OK(cluster_->Settle());
  const auto snapshot = Must(proxy.GetSnapshot());
  Put(root_, "changed", "new");
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(snapshot->Get("changed"), Holds("old", 1));

  ASSERT_OK(cluster_->AdvanceTime(Hours(3)));
  ASSERT_OK(replica.Compact());
  EXPECT_THAT(snapshot->Get("changed"), StatusIs(kOutOfRange));
  EXPECT_THAT(snapshot->Get("same"), Holds("old", 1));
  const auto scanner = Must(snapshot->Scan());
  EXPECT_THAT(Drain(*scanner), StatusIs(kOutOfRange));
  EXPECT_THAT(scanner->Next(), StatusIs(kOutOfRange));
  EXPECT_THAT(proxy.Get("changed"), Holds("new", 2));
}

TEST(Expiry, TheLogIsTrimmedByAgeAndByBytes) {
  const auto cluster =
      Must(Cluster::Create({.retention = {.log_age = Minutes(10), .log_bytes = kMiB}}));
  Store& root = cluster->root();
  Fill(root, "k", 300, 100);
  ASSERT_OK(cluster->AdvanceTime(Minutes(6)));
  const Index young = Put(root, "young", "v");
  Put(root, "younger", "v");
  ASSERT_OK(cluster->Settle());
  EXPECT_EQ(StatsOf(root).log_first_index, 1U);
  ASSERT_OK(cluster->AdvanceTime(Minutes(6)));
  EXPECT_EQ(StatsOf(root).log_first_index, young);

  for (int i = 0; i < 30; ++i) Put(root, Key("large", i), RandomBytes(100 * kKiB, i));
  ASSERT_OK(cluster->Settle());
  const NodeStats stats = StatsOf(root);
  EXPECT_LE(stats.log_bytes, kMiB);
  EXPECT_NEAR(root.index() + 1 - stats.log_first_index, 9, 1);
  EXPECT_THAT(root.GetAt("young", young - 1), IsAbsent());
}

TEST(Expiry, AnIdleNodeShrinksOnItsOwnTimer) {
  const TempDir temp;
  const RetentionOptions retention = {.history = Seconds(1), .log_age = Seconds(1)};
  const auto store = Must(Store::Open({.dir = temp.path(), .retention = retention}));
  Contents last;
  for (int round = 0; round < 20; ++round) last = Fill(*store, "k", 100, 10 * kKiB, round * 100UL);
  EXPECT_TRUE(Eventually([&] { return DirectoryBytes(temp.path()) < 5 * kMiB; }))
      << DirectoryBytes(temp.path()) << " B for 1 MB of data";
  EXPECT_EQ(CountReadable(*store, last), last.size());
}

}  // namespace
}  // namespace qs::test
