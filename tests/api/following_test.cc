// How a follower judges its parent: the age of its view, failover, loops and foreign histories.
#include "tests/api/common.h"

namespace qs::test {
namespace {

constexpr FollowOptions kImpatient = {.silence_timeout = Seconds(1), .stale_after = Seconds(1)};

TEST(ViewAge, GrowsBelowACutAndTurnsReadsWithAMaxAgeIntoErrors) {
  const auto cluster = Must(Cluster::Create());
  Store& root = cluster->root();
  Put(root, "k", "v");
  Replica& top = *Must(cluster->AddReplica());
  Replica& middle = *Must(cluster->AddReplica({.upstreams = {cluster->address(top)}}));
  Proxy& proxy = *Must(cluster->AddProxy({.upstreams = {cluster->address(middle)}}));
  ASSERT_OK(cluster->AdvanceTime(Hours(1)));
  EXPECT_EQ(proxy.position().age, absl::ZeroDuration()) << "an idle root is not stale";

  cluster->Disconnect(root);
  ASSERT_OK(cluster->AdvanceTime(Seconds(90)));
  constexpr ReadOptions kFresh = {.max_age = Seconds(89)};
  for (Node* node : std::initializer_list<Node*>{&top, &middle, &proxy}) {
    EXPECT_EQ(node->position().age, Seconds(90));
    for (int read = 0; read < 3; ++read) EXPECT_THAT(node->Get("k"), Holds("v"));
    EXPECT_THAT(node->Get("k", {.max_age = Seconds(91)}), Holds("v"));
    Answers answers;
    node->GetAsync("k", kFresh, answers.Callback());
    const std::pair<const char*, absl::Status> reads[] = {
        {"Get", node->Get("k", kFresh).status()},
        {"Get of an absent key", node->Get("none", kFresh).status()},
        {"TryGet", node->TryGet("k", kFresh).value().status()},
        {"GetAsync", answers.Await(1).at(0).status()},
        {"GetStored", node->GetStored("k", kFresh).status()},
        {"MultiGet", node->MultiGet({"k"}, kFresh).status()},
        {"Scan", ScanAll(*node, {.read = kFresh}).status()},
        {"GetSnapshot", node->GetSnapshot(kFresh).status()},
    };
    for (const auto& [name, status] : reads) EXPECT_THAT(status, StatusIs(kUnavailable)) << name;
  }
  EXPECT_THAT(root.Get("k", {.max_age = absl::ZeroDuration()}), Holds("v"));

  cluster->Reconnect(root);
  ASSERT_OK(cluster->Settle());
  EXPECT_THAT(proxy.Get("k", {.max_age = Seconds(1)}), Holds("v"));
}

class Following : public ::testing::Test {
 protected:
  Deployment deployment_;
  RootHost& root_ = deployment_.root();
};

TEST_F(Following, TheAgeStaysRightAcrossARestart) {
  Put(*root_, "k", "v");
  const absl::Time start = absl::Now();
  ReplicaHost& replica = deployment_.AddReplica();
  // Once the view is known to date from after `start`, no delay can make it older than that.
  ASSERT_TRUE(Eventually([&] {
    const absl::Duration since_start = absl::Now() - start;
    return replica->position().age < since_start;
  }));
  root_.Stop();
  const absl::Time cut = absl::Now();
  ASSERT_TRUE(Eventually([&] { return replica->position().age > Seconds(1); }));
  replica.Restart();

  const absl::Duration at_least = absl::Now() - cut;
  const absl::Duration age = replica->position().age;
  EXPECT_GE(age, at_least - Milliseconds(10));
  EXPECT_LE(age, absl::Now() - start + Seconds(1));
  const auto client = deployment_.Connect(replica.address());
  EXPECT_THAT(client->Get("k", {.max_age = Milliseconds(500)}), StatusIs(kUnavailable));
  EXPECT_THAT(client->Get("k", {.max_age = Hours(1)}), Holds("v"));
}

TEST_F(Following, AFollowerLeavesAParentThatIsDeadOrSilent) {
  for (const auto fail : {&Forwarder::Cut, &Forwarder::Freeze}) {
    SCOPED_TRACE(fail == &Forwarder::Cut ? "dead" : "silent");
    Forwarder link(root_.port());
    ReplicaHost& follower = deployment_.AddReplica(
        {.upstreams = {link.address(), root_.address()}, .follow = kImpatient});
    ProxyHost& child = deployment_.AddProxy({.upstreams = {follower.address()}});
    (link.*fail)();
    const Index index = Put(*root_, "k", link.address());
    deployment_.CatchUp(*child);
    EXPECT_THAT(child->Get("k"), Holds(link.address(), index));
    EXPECT_TRUE(EventuallyFollows(*follower, root_.address()));
    EXPECT_EQ(follower.stats().snapshots_loaded, 1U);
    child.Stop();
    follower.Stop();
  }
}

TEST_F(Following, AFollowerLeavesAStaleParent) {
  Forwarder link(root_.port());
  ReplicaHost& stale = deployment_.AddReplica({.upstreams = {link.address()}});
  ProxyHost& proxy =
      deployment_.AddProxy({.upstreams = {stale.address(), root_.address()}, .follow = kImpatient});
  link.Cut();
  Put(*root_, "k", "v");
  deployment_.CatchUp(*proxy);
  EXPECT_TRUE(EventuallyFollows(*proxy, root_.address()));
}

TEST_F(Following, ANewNodeSkipsUpstreamsThatCannotServeIt) {
  const ReservedPort nobody;
  Put(*root_, "k", "v");
  ReplicaHost& never_ready = deployment_.LaunchReplica({.upstreams = {nobody.address()}});
  ProxyHost& proxy = deployment_.AddProxy();
  ReplicaHost& follower = deployment_.AddReplica(
      {.upstreams = {nobody.address(), never_ready.address(), proxy.address(), root_.address()}});
  EXPECT_TRUE(EventuallyFollows(*follower, root_.address()));
  follower.Stop();
  never_ready.Stop();
}

TEST_F(Following, AParentThatIsBehindNeverLowersTheIndex) {
  Forwarder link(root_.port());
  Put(*root_, "k", "old");
  ReplicaHost& behind = deployment_.AddReplica({.upstreams = {link.address()}});
  link.Cut();
  Put(*root_, "k", "new");
  ReplicaHost& follower = deployment_.AddReplica();
  follower.options.upstreams = {behind.address()};
  follower.Restart();
  ASSERT_TRUE(EventuallyFollows(*follower, behind.address()));
  EXPECT_THAT(follower->WaitFor(3, kBriefly), StatusIs(kDeadlineExceeded));
  EXPECT_THAT(follower->Get("k"), Holds("new", 2));

  link.Restore();
  Put(*root_, "k", "newer");
  deployment_.CatchUp(*follower);
  EXPECT_EQ(follower.stats().snapshots_loaded, 0U);
}

TEST_F(Following, ReplicasThatNameEachOtherFindTheRoot) {
  // Only the loop itself can be the reason to move on.
  constexpr FollowOptions kNeverStale = {.stale_after = Hours(1)};
  ReplicaHost& a = deployment_.AddReplica({.follow = kNeverStale});
  ReplicaHost& b =
      deployment_.AddReplica({.upstreams = {a.address(), root_.address()}, .follow = kNeverStale});
  b.options.upstreams = {a.address()};
  b.Restart();
  a.options.upstreams = {a.address(), b.address(), root_.address()};
  a.Restart();
  Put(*root_, "k", "v");
  deployment_.CatchUp(*b);
  EXPECT_TRUE(EventuallyFollows(*a, root_.address()));
}

TEST_F(Following, ALoopWithNoWayOutIsNamedAndGrowsOld) {
  Put(*root_, "k", "v");
  ReplicaHost& a = deployment_.AddReplica();
  ReplicaHost& b = deployment_.AddReplica({.upstreams = {a.address()}});
  a.options.upstreams = {b.address()};
  a.Restart();
  EXPECT_TRUE(Eventually([&] {
    return ::testing::Value(a.stats().upstream_error + b.stats().upstream_error, HasSubstr("loop"));
  }));
  EXPECT_TRUE(
      Eventually([&] { return std::min(a->position().age, b->position().age) > Seconds(1); }));
  EXPECT_THAT(b->Get("k"), Holds("v"));
}

// Something else appears at the address of the root, which had written "ours" at 1 and 2.
struct Impostor {
  const char* name;
  bool from_copy;  // It starts from the root's directory as it was at index 1.
  int writes;
  bool trimmed;  // It can only offer a snapshot.
  const char* cause;
};

void PrintTo(const Impostor& impostor, std::ostream* out) { *out << impostor.name; }

class Refusing : public Following, public ::testing::WithParamInterface<Impostor> {};

INSTANTIATE_TEST_SUITE_P(, Refusing,
                         ::testing::Values(Impostor{"EmptyRoot", false, 0, false, "database"},
                                           Impostor{"OtherDatabase", false, 5, false, "database"},
                                           Impostor{"RolledBack", true, 0, false, "behind|fork"},
                                           Impostor{"ForkOfEqualLength", true, 1, false, "fork"},
                                           Impostor{"LongerFork", true, 5, false, "fork"},
                                           Impostor{"ForkWithoutLog", true, 5, true, "fork"}),
                         ::testing::PrintToStringParamName());

TEST_P(Refusing, AFollowerKeepsItsDataAndNamesTheCause) {
  const StoreOptions original = root_.options;
  StoreOptions impostor = {.dir = deployment_.NewPath()};
  Put(*root_, "a", "ours");
  root_.Stop();
  if (GetParam().from_copy) CopyDirectory(original.dir, impostor.dir);
  root_.Start();
  Put(*root_, "b", "ours");
  Node* const followers[] = {&*deployment_.AddReplica(), &*deployment_.AddProxy()};
  const Contents ours = Must(ScanAll(*root_));

  root_.Stop();
  if (GetParam().trimmed) impostor.retention.log_bytes = 1;
  {
    const auto store = Must(Store::Open(impostor));
    for (int i = 0; i < GetParam().writes; ++i) Put(*store, "b", Key("theirs", i));
    ASSERT_OK(store->Compact());
  }
  root_.options = impostor;
  root_.Start();
  for (Node* follower : followers) {
    const auto cause = ContainsRegex(GetParam().cause);
    EXPECT_TRUE(Eventually([&] {
      return ::testing::Value(StatsOf(*follower).upstream_error, cause);
    })) << StatsOf(*follower).upstream_error;
    EXPECT_THAT(follower->WaitFor(3, kBriefly), StatusIs(kDeadlineExceeded, cause));
    EXPECT_EQ(Must(ScanAll(*follower)), ours);
  }

  root_.options = original;
  root_.Restart();
  Put(*root_, "c", "ours");
  for (Node* follower : followers) {
    deployment_.CatchUp(*follower);
    EXPECT_EQ(Must(ScanAll(*follower)), Must(ScanAll(*root_)));
    EXPECT_TRUE(EventuallyFollows(*follower, root_.address()));
  }
}

}  // namespace
}  // namespace qs::test
