// qs::testing::Cluster's own controls, and the cases that need a node held at an index.
#include <random>

#include "tests/api/common.h"

namespace qs::test {
namespace {

class ClusterTest : public ::testing::Test {
 protected:
  std::unique_ptr<Cluster> cluster_ = Must(Cluster::Create());
  Store& root_ = cluster_->root();
};

TEST_F(ClusterTest, NodesArriveSettledAndFollowTheirDefaults) {
  Put(root_, "k", "v");
  Proxy& first = *Must(cluster_->AddProxy());
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& second = *Must(cluster_->AddProxy());
  EXPECT_EQ(StatsOf(first).upstream, cluster_->address(root_));
  EXPECT_EQ(StatsOf(replica).upstream, cluster_->address(root_));
  EXPECT_EQ(StatsOf(second).upstream, cluster_->address(replica));

  for (int i = 0; i < 20; ++i) {
    for (Node* node : std::initializer_list<Node*>{&first, &replica, &second}) {
      EXPECT_THAT(node->Get("k"), Holds(i == 0 ? "v" : Key("v", i - 1)));
    }
    Put(root_, "k", Key("v", i));
    ASSERT_OK(cluster_->Settle());
  }
}

TEST_F(ClusterTest, ClustersAreIndependent) {
  const auto other = Must(Cluster::Create());
  Replica& ours = *Must(cluster_->AddReplica());
  Replica& theirs = *Must(other->AddReplica());
  Put(root_, "k", "v");
  cluster_->Disconnect(ours);
  other->Disconnect(theirs);
  ASSERT_OK(cluster_->AdvanceTime(Hours(1)));
  EXPECT_EQ(theirs.position().age, absl::ZeroDuration());
  other->Reconnect(theirs);
  ASSERT_OK(other->Settle());
  EXPECT_THAT(theirs.Get("k"), IsAbsent());
}

TEST_F(ClusterTest, BadOptionsAreRefused) {
  EXPECT_THAT(Cluster::Create({.compression = {.level = 99}}), StatusIs(kInvalidArgument));
  EXPECT_THAT(cluster_->AddProxy({.cache = {.hard_limit_bytes = 1}}), StatusIs(kInvalidArgument));
  EXPECT_OK(cluster_->AddProxy());
}

TEST_F(ClusterTest, AHeldNodeAndItsChildrenStopAtTheIndex) {
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy());
  cluster_->HoldAt(replica, 2);
  for (int i = 1; i <= 6; ++i) Put(root_, "k", std::to_string(i));
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(proxy.Get("k"), Holds("2", 2));
  EXPECT_THAT(replica.WaitFor(3, kBriefly), StatusIs(kDeadlineExceeded));

  cluster_->HoldAt(replica, 4);
  ASSERT_OK(cluster_->AdvanceTime(Minutes(1)));
  EXPECT_THAT(proxy.Get("k"), Holds("4", 4));
  // It lacks writes that are a minute old, whatever heartbeats reach it.
  EXPECT_GE(replica.position().age, Minutes(1));
  EXPECT_GE(proxy.position().age, Minutes(1));

  cluster_->Release(replica);
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(proxy.Get("k"), Holds("6", 6));
  EXPECT_EQ(proxy.position().age, absl::ZeroDuration());
}

TEST_F(ClusterTest, DisconnectCutsBothWaysUntilReconnect) {
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy());
  Must(root_.Write(Batch().Put("k", "old").Put("empty", "")));
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(proxy.Get("k"), Holds("old"));
  ASSERT_OK(cluster_->EvictAll(proxy));

  cluster_->Disconnect(replica);
  Put(root_, "k", "new");
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(replica.Get("k"), Holds("old"));
  EXPECT_THAT(proxy.Get("k"), StatusIs(kUnavailable));
  EXPECT_THAT(proxy.Get("none"), IsAbsent());
  EXPECT_EQ(Must(ScanAll(proxy, {.keys_only = true})).size(), 2U);

  cluster_->Reconnect(replica);
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(proxy.Get("k"), Holds("new"));
  EXPECT_THAT(proxy.Get("empty"), Holds(""));
}

TEST_F(ClusterTest, EvictAllDropsHotWindowAndPinnedValues) {
  Proxy& proxy = *Must(cluster_->AddProxy({.cache = {.pinned_prefixes = {"pinned"}}}));
  Contents data = Fill(root_, "pinned", 10, 100);
  data.merge(Fill(root_, "plain", 10, 100));
  ASSERT_OK(cluster_->Settle());
  cluster_->Disconnect(proxy);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(CountReadable(proxy, data), data.size());
  ASSERT_OK(cluster_->EvictAll(proxy));
  EXPECT_EQ(CountHeld(proxy, data), 0U);
  cluster_->Reconnect(proxy);
  ASSERT_OK(cluster_->Settle());
  EXPECT_EQ(CountReadable(proxy, data), data.size());
}

// Keys A to K are written at indexes 1 to 11. The proxy is at 5, between its replicas at 2 and 9.
TEST_F(ClusterTest, AProxyAnswersForItsOwnIndexWhicheverReplicaItAsks) {
  Replica& behind = *Must(cluster_->AddReplica());
  Replica& ahead = *Must(cluster_->AddReplica());
  const auto add_proxy = [&](const std::vector<std::string>& replicas) {
    Proxy* proxy = Must(cluster_->AddProxy(
        Valueless({.upstreams = {cluster_->address(root_)}, .replicas = replicas})));
    cluster_->HoldAt(*proxy, 5);
    return proxy;
  };
  Proxy* const proxies[] = {add_proxy({cluster_->address(behind), cluster_->address(ahead)}),
                            add_proxy({cluster_->address(ahead), cluster_->address(behind)}),
                            add_proxy({cluster_->address(ahead)})};
  Proxy& asks_behind = *add_proxy({cluster_->address(behind)});
  cluster_->HoldAt(behind, 2);
  cluster_->HoldAt(ahead, 9);
  for (char key = 'A'; key <= 'K'; ++key) Put(root_, std::string(1, key), std::string(2, key));
  ASSERT_OK(cluster_->Settle());

  const Entry e = {"EE", 5};
  const auto none = std::nullopt;
  for (Proxy* proxy : proxies) {
    EXPECT_THAT(Must(proxy->MultiGet({"E", "F", "G", "H", "I"})).entries,
                ElementsAre(e, none, none, none, none));
    EXPECT_EQ(Must(ScanAll(*proxy, {.begin = "E", .end = "J"})), (Contents{{"E", e}}));
  }

  // A replica that is behind can still supply what it has reached, and the window holds the rest.
  EXPECT_THAT(asks_behind.Get("B"), Holds("BB", 2));
  EXPECT_THAT(asks_behind.Get("F"), IsAbsent());
  EXPECT_THAT(asks_behind.Get("E", {.timeout = kBriefly}),
              AnyOf(StatusIs(kUnavailable), StatusIs(kDeadlineExceeded)));
}

TEST_F(ClusterTest, TheWindowCoversWhatTheOnlyReplicaHasNotReached) {
  Replica& behind = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy({.upstreams = {cluster_->address(root_)},
                                           .replicas = {cluster_->address(behind)},
                                           .cache = {.soft_limit_bytes = 0, .window = {}}}));
  cluster_->HoldAt(behind, 2);
  cluster_->HoldAt(proxy, 5);
  for (char key = 'A'; key <= 'K'; ++key) Put(root_, std::string(1, key), std::string(2, key));
  ASSERT_OK(cluster_->AdvanceTime(Hours(1)));
  ASSERT_OK(proxy.Compact());
  EXPECT_EQ(StatsOf(proxy).window_first_index, 3U);
  EXPECT_EQ(Must(ScanAll(proxy, {.begin = "E", .end = "J"})), (Contents{{"E", {"EE", 5}}}));
}

// H is written at 4 and 8, the proxy is at 5, and the replica has both.
TEST_F(ClusterTest, AProxyFetchesTheVersionOfItsOwnIndex) {
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy());
  cluster_->HoldAt(proxy, 5);
  for (int i = 1; i <= 9; ++i) Put(root_, i % 4 == 0 ? "H" : "other", std::to_string(i));
  ASSERT_OK(cluster_->Settle());
  ASSERT_OK(cluster_->EvictAll(proxy));
  EXPECT_THAT(replica.GetAt("H", 5), Holds("4", 4));
  EXPECT_THAT(proxy.Get("H"), Holds("4", 4));
  cluster_->Release(proxy);
  ASSERT_OK(cluster_->Settle());
  EXPECT_THAT(proxy.Get("H"), Holds("8", 8));
}

TEST_F(ClusterTest, RandomControlsNeverChangeAnAnswer) {
  const uint64_t seed = 1 + GTEST_FLAG_GET(random_seed);
  SCOPED_TRACE("seed " + std::to_string(seed));
  std::mt19937_64 random(seed);
  Replica* replica = Must(cluster_->AddReplica());
  Proxy* proxy = Must(cluster_->AddProxy({.cache = {.soft_limit_bytes = 4 * kKiB}}));
  Node* const nodes[] = {replica, proxy};
  std::vector<Contents> states = {{}};
  int answered = 0;

  for (int step = 0; step < 100 && !HasFailure(); ++step) {
    Node& node = *nodes[random() % 2];
    const std::string key = Key("k", static_cast<int>(random() % 12));
    Contents state = states.back();
    if (random() % 4 == 0) {
      Delete(root_, key);
      state.erase(key);
    } else {
      const std::string value = RandomBytes(kKiB, step);
      state[key] = {value, Put(root_, key, value)};
    }
    states.push_back(std::move(state));

    const std::function<void()> controls[] = {
        [&] { cluster_->Disconnect(node); },
        [&] { cluster_->HoldAt(node, root_.index() + 1); },
        [&] { Must(cluster_->EvictAll(*proxy)); },
        [&] { Must(cluster_->AdvanceTime(Minutes(50))); },
    };
    if (const size_t pick = random() % 10; pick < std::size(controls)) {
      controls[pick]();
    } else {
      cluster_->Reconnect(node);
      cluster_->Release(node);
    }
    ASSERT_OK(cluster_->Settle()) << "step " << step;
    EXPECT_EQ(Must(ScanAll(*replica)), states[replica->index()]) << "step " << step;
    if (const auto seen = ScanAll(*proxy, {.read = {.timeout = kBriefly}}); seen.ok()) {
      EXPECT_EQ(*seen, states[proxy->index()]) << "step " << step;
      ++answered;
    }
  }
  EXPECT_GT(answered, 30);
  for (Node* node : nodes) {
    cluster_->Reconnect(*node);
    cluster_->Release(*node);
  }
  ASSERT_OK(cluster_->Settle());
  ASSERT_TRUE(EventuallyFetchesNothing(*proxy));
  EXPECT_EQ(Must(ScanAll(*proxy)), states.back());
}

}  // namespace
}  // namespace qs::test
