// Discovery and the choice of parents, through the host's own resolver.
#include <algorithm>
#include <mutex>
#include <vector>

#include "tests/fleet/fleet.h"

namespace qs::test {
namespace {

using ::testing::HasSubstr;

class Directory {
 public:
  void Set(absl::StatusOr<std::vector<Endpoint>> answer) {
    const std::lock_guard lock(mu_);
    answer_ = std::move(answer);
  }

  // Returns once a look-up that began after this call has been dealt with.
  void AwaitRefresh() {
    const int before = asked_;
    ASSERT_TRUE(Eventually([&] { return asked_ > before + 2; }));
  }

  DiscoveryOptions discovery() {
    return {.refresh = absl::Milliseconds(20), .resolver = [this](std::string_view name) {
              const std::lock_guard lock(mu_);
              EXPECT_EQ(name, "fleet");
              ++asked_;
              return answer_;
            }};
  }

 private:
  std::mutex mu_;
  absl::StatusOr<std::vector<Endpoint>> answer_ = absl::UnavailableError("the directory is down");
  std::atomic<int> asked_ = 0;
};

class Resolver : public ::testing::Test {
 protected:
  ReplicaOptions DiscoveringReplica(const std::string& name, int max_children = 8) {
    return {.upstreams = {"resolver://fleet"},
            .follow = {.max_children = max_children},
            .node = SmallNode(name),
            .discovery = directory_.discovery()};
  }

  Directory directory_;
  Deployment deployment_;
};

TEST_F(Resolver, BadNamesAreRefusedAtOpen) {
  const struct {
    std::string address;
    DiscoveryOptions discovery;
    std::string message;
  } cases[] = {
      {"resolver://fleet", {}, "needs discovery.resolver"},
      {"consul://", {}, "not a service name"},
      {"consul://a/../../kv?x", {}, "not a service name"},
      {"consul://qs", {.consul = {.url = "127.0.0.1:8500"}}, "must start with http"},
      {"consul://qs",
       {.consul = {.url = "http://consul.invalid:1", .token_file = "t"}},
       "in clear"},
      {"srv://a b", {}, "not a service name"},
      {"srv://qs.invalid", {.dns_server = "dns.invalid:53"}, "must be IP:port"},
      {"gopher://qs", {}, "gopher"},
  };
  for (const auto& c : cases) {
    EXPECT_THAT(
        Replica::Open(
            {.dir = deployment_.NewPath(), .upstreams = {c.address}, .discovery = c.discovery}),
        FailsWith(HasSubstr(c.message)))
        << c.address;
  }
}

TEST_F(Resolver, TheLastGoodListOutlastsAFailureAnEmptyAnswerAndARestart) {
  Fill(*deployment_.root(), 3);
  ProxyOptions options = ColdProxy();
  options.upstreams = {"resolver://fleet"};
  options.discovery = directory_.discovery();
  ProxyHost& proxy = deployment_.LaunchProxy(options);
  EXPECT_TRUE(Eventually([&] {
    return proxy.stats().upstream_error.find("the directory is down") != std::string::npos;
  }));
  EXPECT_THAT(proxy->Get("k"), StatusIs(absl::StatusCode::kUnavailable));

  directory_.Set(std::vector<Endpoint>{{deployment_.root().address()}});
  deployment_.CatchUp(*proxy);
  directory_.AwaitRefresh();
  EXPECT_TRUE(ReadsRight(*proxy, 0));

  directory_.Set(std::vector<Endpoint>());
  directory_.AwaitRefresh();
  EXPECT_TRUE(ReadsRight(*proxy, 1));

  directory_.Set(absl::UnavailableError("down again"));
  proxy.Restart();
  EXPECT_TRUE(ReadsRight(*proxy, 2));
  Put(*deployment_.root(), "later", "1");
  deployment_.CatchUp(*proxy);
}

TEST_F(Resolver, AFollowerLeavesAParentThatIsNoLongerListed) {
  ReplicaHost& first = deployment_.AddReplica({.node = SmallNode()});
  ReplicaHost& second = deployment_.AddReplica({.node = SmallNode()});
  directory_.Set(std::vector<Endpoint>{{first.address()}});
  ReplicaHost& follower = deployment_.AddReplica(DiscoveringReplica("follower"));
  EXPECT_TRUE(Eventually([&] { return follower.stats().upstream == first.address(); }));

  directory_.Set(std::vector<Endpoint>{{second.address()}});
  EXPECT_TRUE(Eventually([&] { return follower.stats().upstream == second.address(); }));
  EXPECT_EQ(follower.stats().snapshots_loaded, 1);
}

TEST_F(Resolver, ReplicasBuildATreeWithBoundedChildrenAndMendIt) {
  constexpr size_t kReplicas = 7;
  RootHost& root = deployment_.root();
  std::vector<Endpoint> everyone = {{root.address()}};
  std::vector<ReplicaHost*> replicas;
  for (size_t i = 0; i < kReplicas; ++i) {
    replicas.push_back(&deployment_.LaunchReplica(DiscoveringReplica(std::to_string(i), 2)));
    everyone.push_back({replicas.back()->address()});
  }
  directory_.Set(everyone);

  std::vector<TreeNode> tree;
  const auto is_tree_of = [&](size_t nodes) {
    tree = root.stats().tree;
    std::erase_if(tree, [](const TreeNode& node) { return node.lost; });
    return tree.size() == nodes && std::ranges::all_of(tree, [&](const TreeNode& node) {
             return std::ranges::count(tree, node.id, &TreeNode::parent) <= 2;
           });
  };
  ASSERT_TRUE(Eventually([&] { return is_tree_of(1 + kReplicas); }));

  const auto grandchild = std::ranges::find_if(
      tree, [&](const TreeNode& node) { return node.parent != 0 && node.parent != tree[0].id; });
  ASSERT_NE(grandchild, tree.end());
  ReplicaHost* parent =
      replicas[std::stoi(std::ranges::find(tree, grandchild->parent, &TreeNode::id)->name)];
  parent->Stop();
  std::erase(replicas, parent);
  Put(*root, "after", "1");
  for (ReplicaHost* replica : replicas) deployment_.CatchUp(**replica);
  EXPECT_TRUE(Eventually([&] { return is_tree_of(kReplicas); }));
}

TEST_F(Resolver, AnAddressThatMustNotGetTheTokenIsSkippedAndNamed) {
  // Refused before any connection is made.
  directory_.Set(std::vector<Endpoint>{{"elsewhere.invalid:1"}});
  ReplicaHost& replica = deployment_.LaunchReplica(DiscoveringReplica("r"));
  EXPECT_TRUE(Eventually(
      [&] { return replica.stats().upstream_error.find("token in clear") != std::string::npos; }));
}

TEST_F(Resolver, AClientFollowsTheListAndNeverReadsBackwards) {
  Forwarder link(deployment_.root().port());
  ReplicaHost& behind =
      deployment_.AddReplica({.upstreams = {link.address()}, .node = SmallNode()});
  link.Cut();
  const auto client = Must(Client::Connect({.address = "resolver://fleet",
                                            .security = deployment_.security(),
                                            .discovery = directory_.discovery()}));
  EXPECT_THAT(client->Get("key"), FailsWith(HasSubstr("the directory is down")));

  directory_.Set(std::vector<Endpoint>{{deployment_.root().address()}});
  directory_.AwaitRefresh();
  const Index index = Put(*client, "key", "value");
  directory_.Set(std::vector<Endpoint>{{behind.address()}});
  directory_.AwaitRefresh();
  EXPECT_FALSE(client->Get("key", {.timeout = absl::Milliseconds(300)}).ok());

  link.Restore();
  deployment_.CatchUp(*behind);
  EXPECT_EQ(Must(client->Get("key")), (Entry{"value", index}));
}

}  // namespace
}  // namespace qs::test
