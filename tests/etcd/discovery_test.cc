// Roots that find etcd's members by name.
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "tests/etcd/servers.h"
#include "tests/fleet/consul_agent.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using Endpoints = std::vector<Endpoint>;

bool Uses(const RootHost& root, const std::string& member) {
  return Eventually([&] { return root.stats().upstream == "etcd at " + member; });
}

class Resolver {
 public:
  void Set(absl::StatusOr<Endpoints> answer) {
    const std::lock_guard lock(mu_);
    answer_ = std::move(answer);
  }

  // Returns once a look-up that began after this call has been dealt with.
  void AwaitRefresh() const {
    const int before = asked_;
    ASSERT_TRUE(Eventually([&] { return asked_ > before + 2; }));
  }

 protected:
  EtcdOptions Resolving(EtcdOptions options = {.insecure = true, .create_database = true}) {
    options.endpoints = {"resolver://etcd"};
    options.timeout = kPatience;
    options.discovery.refresh = absl::Milliseconds(20);
    options.discovery.resolver = [this](std::string_view name) {
      const std::lock_guard lock(mu_);
      EXPECT_EQ(name, "etcd");
      ++asked_;
      return answer_;
    };
    return options;
  }

 private:
  std::mutex mu_;
  absl::StatusOr<Endpoints> answer_ = absl::UnavailableError("the directory is down");
  std::atomic<int> asked_ = 0;
};

// The resolver comes first, so that it outlives the roots.
class FindingEtcd : protected Resolver, public EtcdTest {};

TEST_F(FindingEtcd, TheLastGoodListOutlastsAFailureAnEmptyAnswerAndARestart) {
  const EtcdCluster etcd(1);
  const std::string& member = etcd.options().endpoints[0];
  RootHost& root = LaunchRoot(Resolving());
  EXPECT_TRUE(Reports(root, "resolver://etcd: the directory is down"));

  Set(Endpoints{{member}});
  AwaitRefresh();
  EXPECT_EQ(Put(*root, "k", "found"), 1);
  Set(Endpoints());
  AwaitRefresh();
  EXPECT_EQ(Put(*root, "k", "empty"), 2);
  Set(absl::UnavailableError("down again"));
  AwaitRefresh();
  EXPECT_EQ(Put(*root, "k", "failed"), 3);
  root.Restart();
  EXPECT_EQ(Put(*root, "k", "restarted"), 4);
  EXPECT_EQ(etcd.State().head.index, 4);
}

TEST_F(FindingEtcd, ARootPassesOverBadMembersAndLeavesOneThatIsNoLongerListed) {
  const EtcdCluster etcd(1);
  const ReservedPort dead;
  Forwarder old_member(etcd.port(0));
  Forwarder new_member(etcd.port(0));
  // The remote one is tried last.
  Set(Endpoints{{"no address"}, {dead.address()}, {old_member.address(), /*remote=*/true}});
  RootHost& root = LaunchRoot(Resolving());
  EXPECT_TRUE(Uses(root, old_member.address()));
  EXPECT_EQ(Put(*root, "k", "old"), 1);

  Set(Endpoints{{new_member.address()}});
  EXPECT_TRUE(Uses(root, new_member.address()));
  old_member.Cut();
  EXPECT_EQ(Put(*root, "k", "new"), 2);
  Must(root->WaitFor(Put(*AddRoot(etcd.options()), "k", "from another root"), kPatience));
}

TEST_F(FindingEtcd, ARootPassesOverAMemberOfAnotherCluster) {
  const EtcdCluster ours(1);
  const EtcdCluster theirs(1);
  const Endpoint our_member{ours.options().endpoints[0], /*remote=*/true};
  const Endpoint their_member{theirs.options().endpoints[0]};
  Set(Endpoints{our_member});
  RootHost& root = AddRoot(Resolving());
  Put(*root, "k", "before");

  Set(Endpoints{their_member});
  ASSERT_TRUE(Reports(root, "holds no log"));
  Set(Endpoints{their_member, our_member});
  EXPECT_TRUE(Uses(root, our_member.address));
  EXPECT_EQ(Put(*root, "k", "after"), 2);
  EXPECT_FALSE(theirs.State().lineage.has_value());
}

TEST_F(FindingEtcd, TlsExpectsTheNameThatAMemberWasFoundUnder) {
  // The certificate has the address too, so only a check of the name can refuse it.
  const EtcdCluster etcd(1, {}, Certificate(NewPath(), "DNS:right.invalid,IP:127.0.0.1"));
  const std::string& member = etcd.options().endpoints[0];
  Set(Endpoints{{.address = member, .tls_name = "right.invalid"}});
  RootHost& root = AddRoot(Resolving(etcd.options()));
  EXPECT_EQ(Put(*root, "k", "v"), 1);

  Set(Endpoints{{.address = member, .tls_name = "wrong.invalid"}});
  AwaitRefresh();
  // The saved list has the name too.
  Set(absl::UnavailableError("down"));
  root.options.etcd.timeout = absl::Milliseconds(500);
  root.Restart();
  EXPECT_TRUE(Reports(root, "Hostname Verification")) << root.stats().upstream_error;
  EXPECT_THAT(root->Write(Batch().Put("k", "no")), StatusIs(kUnavailable));

  root.options.etcd.timeout = kPatience;
  root.options.etcd.tls.server_name = "right.invalid";
  root.Restart();
  EXPECT_EQ(Put(*root, "k", "v"), 2);
}

TEST_F(FindingEtcd, EveryKindOfNameLeadsToEveryMemberOverTls) {
  if (ConsulAgent::Program() == nullptr) {
    const char* ci = std::getenv("CI");  // NOLINT(concurrency-mt-unsafe)
    ASSERT_STRNE(ci, "true") << "CI must run this test, but QS_TEST_CONSUL names no program";
    GTEST_SKIP() << "QS_TEST_CONSUL names no Consul program";
  }
  ConsulAgent agent("a");
  // Address records carry no port, so etcd listens on one port of two more loopback addresses.
  const ReservedPort port;
  const std::string suffix = ":" + std::to_string(port.port());
  const std::string members[] = {"127.0.0.2" + suffix, "127.0.0.3" + suffix};
  // For the service, for its SRV targets, and for the first member's address.
  const TlsOptions tls = Certificate(
      NewPath(), "DNS:etcd.service.consul,DNS:*.addr.a.consul,IP:127.0.0.1,IP:127.0.0.2");
  const EtcdCluster etcd(1, {}, tls, {members[0], members[1]});
  const auto announce = [&](const std::string& address) {
    return Must(
        ConsulRegistration::Start(agent.discovery().consul, "etcd", address, [] { return true; }));
  };
  const auto launch = [&](const std::string& name) {
    return &LaunchRoot({.endpoints = {name},
                        .tls = tls,
                        .timeout = kPatience,
                        .discovery = agent.discovery(),
                        .create_database = true});
  };
  auto first = announce(members[0]);
  const std::vector<RootHost*> roots = {launch("etcd.service.consul" + suffix),
                                        launch("https://etcd.service.consul" + suffix + "/"),
                                        launch("srv://etcd.service.consul")};
  RootHost& by_address = *launch("consul://etcd");
  Index index = 0;
  for (RootHost* root : roots) EXPECT_EQ(Put(**root, "k", "first"), ++index);
  EXPECT_EQ(Put(*by_address, "k", "first"), ++index);

  // The certificate lacks the second address, so only a name can vouch for that member.
  const auto second = announce(members[1]);
  first.reset();
  for (RootHost* root : roots) EXPECT_TRUE(Uses(*root, members[1]));
  EXPECT_TRUE(Reports(by_address, "etcd at " + members[1]));

  agent.Kill();
  for (RootHost* root : roots) {
    root->Restart();
    EXPECT_EQ(Put(**root, "k", "second"), ++index);
  }
}

}  // namespace
}  // namespace qs::test
