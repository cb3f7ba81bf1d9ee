// Getting the data to followers over real sockets: bootstrap, chains, restarts and resync.
#include <filesystem>

#include "tests/api/common.h"

namespace qs::test {
namespace {

class Replication : public ::testing::Test {
 protected:
  explicit Replication(const StoreOptions& root = {}) : deployment_(root) {}

  Deployment deployment_;
  RootHost& root_ = deployment_.root();
};

TEST_F(Replication, DataFlowsThroughAChainOfAnyDepth) {
  Contents data = Fill(*root_, "before", 500, 200);
  std::vector<Node*> nodes;
  std::string parent = root_.address();
  for (int depth = 0; depth < 4; ++depth) {
    // Each starts while its parent is still copying.
    ReplicaHost& replica = deployment_.LaunchReplica({.upstreams = {parent}});
    nodes.push_back(&*replica);
    parent = replica.address();
  }
  nodes.push_back(&*deployment_.AddProxy({.upstreams = {parent}}));
  data.merge(Fill(*root_, "after", 500, 200));

  for (Node* node : nodes) {
    deployment_.CatchUp(*node);
    EXPECT_EQ(Must(ScanAll(*node)), data);
    EXPECT_TRUE(Eventually([&] { return StatsOf(*node).upstream_error.empty(); }));
    const NodeStats stats = StatsOf(*node);
    EXPECT_EQ(stats.keys, data.size());
    EXPECT_LE(stats.snapshots_loaded, 1U);
    EXPECT_EQ(stats.lag_entries, 0U);
    EXPECT_EQ(stats.children, node == nodes.back() ? 0U : 1U);
  }
}

TEST_F(Replication, ANewNodeIsUnavailableUntilItHasCaughtUp) {
  Put(*root_, "k", "v");
  root_.StopServing();
  ReplicaHost& replica = deployment_.LaunchReplica();
  ProxyHost& proxy = deployment_.LaunchProxy({.upstreams = {replica.address()}});
  replica.Restart();
  const auto client = deployment_.Connect(replica.address());
  Reader* const readers[] = {&*replica, &*proxy, client.get()};

  for (Reader* reader : readers) {
    for (const char* key : {"k", "none"}) {
      EXPECT_THAT(reader->Get(key), StatusIs(kUnavailable));
      EXPECT_THAT(reader->MultiGet({key}), StatusIs(kUnavailable));
      EXPECT_FALSE(reader->TryGet(key).value_or(absl::UnavailableError("")).ok());
    }
    EXPECT_THAT(ScanAll(*reader), StatusIs(kUnavailable));
    EXPECT_THAT(reader->GetSnapshot(), StatusIs(kUnavailable));
    EXPECT_THAT(reader->GetDigest(), StatusIs(kUnavailable));
    EXPECT_THAT(reader->WaitUntilReady(kBriefly), StatusIs(kDeadlineExceeded));
    EXPECT_FALSE(StatsOf(*reader).position.ready);
  }
  EXPECT_THAT(replica->GetAt("k", 0), StatusIs(kUnavailable));
  EXPECT_THAT(replica->History("k"), StatusIs(kUnavailable));
  ASSERT_TRUE(Eventually([&] { return !replica.stats().upstream_error.empty(); }));
  EXPECT_THAT(replica->WaitUntilReady(kBriefly), FailsWith(HasSubstr(root_.address())));
  EXPECT_EQ(replica->position().age, absl::InfiniteDuration());

  root_.StartServing();
  for (Reader* reader : readers) {
    ASSERT_OK(reader->WaitUntilReady(kPatience));
    EXPECT_THAT(reader->Get("k"), Holds("v"));
  }
}

TEST(Bootstrap, AProxyCopiesKeysAndOnlyTheWindowsValues) {
  const auto cluster = Must(Cluster::Create());
  const Contents old = Fill(cluster->root(), "old", 200, 8 * kKiB);
  ASSERT_OK(cluster->AdvanceTime(Hours(1)));
  const Contents recent = Fill(cluster->root(), "recent", 20, kKiB);
  Proxy& proxy = *Must(cluster->AddProxy());
  EXPECT_LT(StatsOf(proxy).replicated_bytes, 200 * kKiB);
  cluster->Disconnect(proxy);
  EXPECT_EQ(CountReadable(proxy, recent), recent.size());
  EXPECT_EQ(CountHeld(proxy, old), 0U);
  EXPECT_EQ(Must(proxy.GetDigest()), Must(cluster->root().GetDigest()));
}

TEST_F(Replication, FollowersResumeFromTheLogAfterAnyRestart) {
  ReplicaHost& replica = deployment_.AddReplica();
  ProxyHost& proxy = deployment_.AddProxy({.upstreams = {replica.address()}});
  const auto write_and_restart = [&](auto& host, const char* value) {
    SCOPED_TRACE(value);
    host.StopServing();
    const Index index = Put(*root_, "k", value);
    host.Restart();
    deployment_.CatchUp(*proxy);
    EXPECT_THAT(proxy->Get("k"), Holds(value, index));
  };
  proxy.Stop();
  replica.Stop();
  Put(*root_, "k", "missed");
  proxy.Start();
  replica.Start();
  write_and_restart(replica, "replica");
  write_and_restart(root_, "root");
  write_and_restart(root_, "root again");
  EXPECT_EQ(replica.stats().snapshots_loaded, 0U);
  EXPECT_EQ(proxy.stats().snapshots_loaded, 0U);
}

TEST_F(Replication, NodesServeWhatTheyHoldThroughAnOutageAndARestart) {
  const Contents fetched = Fill(*root_, "fetched", 50, kKiB);
  const Contents unread = Fill(*root_, "unread", 50, kKiB);
  ReplicaHost& replica = deployment_.AddReplica();
  ProxyHost& proxy = deployment_.AddProxy({.cache = {.window = {}}});
  EXPECT_EQ(CountReadable(*proxy, fetched), fetched.size());
  EXPECT_EQ(proxy.stats().misses, fetched.size());
  const Index index = root_->index();
  root_.Stop();

  for (const char* when : {"cut off", "restarted", "restarted without upstreams"}) {
    SCOPED_TRACE(when);
    EXPECT_OK(proxy->WaitFor(index, absl::ZeroDuration()));
    EXPECT_EQ(CountReadable(*replica, unread), unread.size());
    EXPECT_EQ(CountReadable(*proxy, fetched), fetched.size());
    EXPECT_THAT(proxy->Get("none"), IsAbsent());
    EXPECT_THAT(proxy->Get(Key("unread", 0)), StatusIs(kUnavailable));
    EXPECT_EQ(Must(ScanAll(*proxy, {.keys_only = true})).size(), 100U);
    EXPECT_THAT(ScanAll(*proxy), StatusIs(kUnavailable));
    replica.Restart();
    proxy.Restart();
    replica.options.upstreams.clear();
    proxy.options.upstreams.clear();
  }
}

TEST_F(Replication, TheLargestKeyValueAndBatchPassThroughEveryStream) {
  constexpr ReadOptions kSlowly = {.timeout = Minutes(2)};
  Batch batch;
  Contents data;
  for (int i = 0; i < 4; ++i) {
    const std::string key(kMaxKeyBytes, static_cast<char>('a' + i));
    const size_t room = kMaxBatchBytes - batch.size_bytes() - key.size();
    data[key] = {RandomBytes(std::min(kMaxValueBytes, room), i), 1};
    batch.Put(key, data[key].value);
  }
  ASSERT_EQ(batch.size_bytes(), kMaxBatchBytes);
  std::vector<std::string> keys;
  for (const auto& [key, entry] : data) keys.push_back(key);

  ReplicaHost& by_log = deployment_.AddReplica();
  ProxyHost& proxy = deployment_.AddProxy(Valueless({.upstreams = {by_log.address()}}));
  const auto client = deployment_.Connect(proxy.address());
  Mirror mirror(*client);
  mirror.CatchUp(*root_);
  ASSERT_OK(deployment_.Connect(root_.address())->Write(batch));
  mirror.CatchUp(*root_);
  EXPECT_EQ(mirror.contents(), data);
  EXPECT_THAT(mirror.batches(), ElementsAre(1));

  EXPECT_EQ(Must(client->Get(keys[0], kSlowly)), data[keys[0]]);
  EXPECT_EQ(Must(client->MultiGet(keys, kSlowly)).entries.at(3), data[keys[3]]);
  EXPECT_EQ(Must(ScanAll(*client, {.read = kSlowly})), data);

  ReplicaHost& by_snapshot = deployment_.AddReplica({.upstreams = {by_log.address()}});
  EXPECT_EQ(by_snapshot.stats().snapshots_loaded, 1U);
  EXPECT_EQ(Must(by_snapshot->GetDigest()), Must(root_->GetDigest()));
}

TEST_F(Replication, AStalledChildDelaysNobody) {
  Forwarder link(root_.port());
  ReplicaHost& stalled = deployment_.AddReplica({.upstreams = {link.address()}});
  ReplicaHost& healthy = deployment_.AddReplica();
  link.Freeze();
  Fill(*root_, "k", 600, 32 * kKiB);  // More than the sockets hold.
  deployment_.CatchUp(*healthy);
  EXPECT_EQ(stalled->index(), 0U);
  link.Restore();
  deployment_.CatchUp(*stalled);
  EXPECT_EQ(Must(stalled->GetDigest()), Must(root_->GetDigest()));
}

TEST_F(Replication, SnapshotsAreLimitedInNumber) {
  Fill(*root_, "k", 600, 32 * kKiB);
  root_.server_options.max_snapshots = 1;
  root_.Restart();
  Forwarder link(root_.port());
  link.FreezeAfter(256 * kKiB);
  ReplicaHost& first = deployment_.LaunchReplica(
      {.upstreams = {link.address()}, .follow = {.silence_timeout = kPatience}});
  ASSERT_TRUE(Eventually([&] { return link.frozen(); }));

  ReplicaHost& second = deployment_.LaunchReplica();
  EXPECT_TRUE(Eventually([&] {
    return ::testing::Value(second.stats().upstream_error, HasSubstr("snapshot"));
  })) << second.stats().upstream_error;
  EXPECT_FALSE(second->position().ready);
  link.Restore();
  deployment_.CatchUp(*first);
  deployment_.CatchUp(*second);
}

TEST_F(Replication, SnapshotsAreLimitedInRate) {
  Fill(*root_, "k", 300, 16 * kKiB);
  root_.server_options.snapshot_bytes_per_second = kMiB;
  root_.Restart();
  EXPECT_THAT(deployment_.LaunchReplica()->WaitUntilReady(Seconds(1)), StatusIs(kDeadlineExceeded));
}

// A root whose log is so short that a follower soon falls off its end.
class Resync : public Replication {
 protected:
  Resync() : Replication({.retention = {.log_bytes = kMiB}}) {}

  Contents OutrunTheLog(const Node& follower, int mebibytes) {
    Contents written = Fill(*root_, "burst", mebibytes * 256, 4 * kKiB);
    EXPECT_TRUE(Eventually([&] { return root_.stats().log_first_index > follower.index() + 1; }));
    return written;
  }

  Forwarder link_{root_.port()};
};

TEST_F(Resync, ReplacesTheDataWhileReadersAndChildrenCarryOn) {
  Must(root_->Write(Batch().Put("changed", "old").Put("deleted", "old")));
  ReplicaHost& replica = deployment_.AddReplica({.upstreams = {link_.address()}});
  ReplicaHost& child = deployment_.AddReplica({.upstreams = {replica.address()}});
  for (int read = 0; read < 3; ++read) EXPECT_THAT(replica->Get("deleted"), Holds("old"));
  const auto snapshot = Must(replica->GetSnapshot());
  link_.Cut();
  Must(root_->Write(Batch().Put("changed", "new").Delete("deleted").Put("added", "new")));
  OutrunTheLog(*replica, 3);

  link_.Restore();
  EXPECT_TRUE(Eventually([&] {
    const Entries seen = Must(replica->MultiGet({"changed", "deleted"}));
    EXPECT_EQ(seen.entries[0], (seen.index == 1 ? Entry{"old", 1} : Entry{"new", 2}));
    EXPECT_EQ(seen.entries[1].has_value(), seen.index == 1);
    return seen.index > 1;
  }));
  deployment_.CatchUp(*child);
  for (Node* node : {&*replica, &*child}) {
    EXPECT_THAT(node->Get("deleted"), IsAbsent());
    EXPECT_THAT(node->Get("added"), Holds("new", 2));
    EXPECT_THAT(node->GetAt("deleted", 1), StatusIs(kOutOfRange));
    EXPECT_EQ(Must(node->GetDigest()), Must(root_->GetDigest()));
    EXPECT_EQ(StatsOf(*node).snapshots_loaded, 2U);
  }
  EXPECT_THAT(snapshot->Get("deleted"), Holds("old", 1));
}

TEST_F(Resync, AProxyKeepsTheValuesThatAreStillCurrent) {
  const Contents kept = Fill(*root_, "kept", 50, kKiB);
  Put(*root_, "changed", "old");
  ProxyHost& proxy =
      deployment_.AddProxy({.upstreams = {link_.address()}, .cache = {.window = {}}});
  EXPECT_EQ(CountReadable(*proxy, kept), kept.size());
  EXPECT_THAT(proxy->Get("changed"), Holds("old"));
  ASSERT_TRUE(EventuallyFetchesNothing(*proxy));
  link_.Cut();
  Put(*root_, "changed", "new");
  OutrunTheLog(*proxy, 3);
  link_.Restore();
  deployment_.CatchUp(*proxy);
  EXPECT_EQ(proxy.stats().snapshots_loaded, 2U);
  ASSERT_TRUE(EventuallyReachesItsReplicas(*proxy));
  EXPECT_THAT(proxy->Get("changed"), Holds("new"));
  link_.Cut();
  EXPECT_EQ(CountReadable(*proxy, kept), kept.size());
}

TEST_F(Resync, ThatIsCutLeavesTheOldStateAndNoStrayFiles) {
  const Contents old = Fill(*root_, "old", 100, 100);
  ReplicaHost& replica = deployment_.AddReplica(
      {.upstreams = {link_.address()}, .follow = {.silence_timeout = kPatience}});
  link_.Cut();
  OutrunTheLog(*replica, 24);
  const std::string killed = deployment_.NewPath();
  link_.FreezeAfter(12 * kMiB);
  link_.Restore();
  ASSERT_TRUE(Eventually([&] { return link_.frozen(); }));
  EXPECT_EQ(Must(ScanAll(*replica)), old);

  // A copy of the directory is what a kill would leave. Files may move while it is made.
  ASSERT_TRUE(Eventually([&] {
    std::error_code error;
    const std::vector<std::string> files = ListFiles(replica.options.dir);
    std::filesystem::remove_all(killed);
    std::filesystem::copy(replica.options.dir, killed, std::filesystem::copy_options::recursive,
                          error);
    return !error && ListFiles(replica.options.dir) == files;
  }));
  EXPECT_EQ(Must(ScanAll(*Must(Replica::Open({.dir = killed})))), old);
  EXPECT_LT(DirectoryBytes(killed), 2 * kMiB);

  link_.Cut();
  EXPECT_TRUE(Eventually([&] { return root_.stats().children == 0; }));
  replica.Restart();
  EXPECT_EQ(Must(ScanAll(*replica)), old);
  EXPECT_LT(DirectoryBytes(replica.options.dir), 2 * kMiB);

  link_.Restore();
  deployment_.CatchUp(*replica);
  EXPECT_EQ(Must(replica->GetDigest()), Must(root_->GetDigest()));
}

TEST(LogHold, WritesDuringACopyDoNotForceAnother) {
  Deployment deployment({.retention = {.log_age = Milliseconds(1)}});
  RootHost& root = deployment.root();
  Fill(*root, "k", 600, 32 * kKiB);
  Forwarder link(root.port());
  link.FreezeAfter(256 * kKiB);
  ReplicaHost& replica = deployment.LaunchReplica(
      {.upstreams = {link.address()}, .follow = {.silence_timeout = kPatience}});
  ASSERT_TRUE(Eventually([&] { return link.frozen(); }));
  Fill(*root, "during", 500, 100);
  ASSERT_OK(root->Compact());

  link.Restore();
  deployment.CatchUp(*replica);
  EXPECT_EQ(replica.stats().snapshots_loaded, 1U);
  EXPECT_TRUE(Eventually([&] { return root.stats().log_first_index >= root->index(); }));
}

}  // namespace
}  // namespace qs::test
