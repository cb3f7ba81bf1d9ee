// Discovery against real Consul servers, and a fleet in three sites.
#include <algorithm>
#include <array>
#include <cstdio>
#include <list>
#include <sstream>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "tests/fleet/consul_fixture.h"
#include "tests/fleet/fleet.h"

namespace qs::test {
namespace {

using Consul = ConsulTest;

TEST_F(Consul, EveryKindOfNameFindsAllSixInstances) {
  ConsulAgent agent("a");
  Deployment deployment;
  Fill(*deployment.root(), 10);
  // Address records carry no port, so the instances share one, on six loopback addresses.
  const ReservedPort port;
  std::set<std::string> addresses;
  std::vector<std::unique_ptr<Server>> servers;
  std::vector<std::unique_ptr<ConsulRegistration>> registrations;
  for (int i = 1; i <= 6; ++i) {
    const std::string address = "127.0.0." + std::to_string(i) + ":" + std::to_string(port.port());
    addresses.insert(address);
    servers.push_back(Must(Server::Start({address, deployment.security()}, *deployment.root())));
    registrations.push_back(Register(agent, "qs", address));
  }

  std::vector<ProxyHost*> proxies;
  for (const std::string& name : std::vector<std::string>{
           "consul://qs", "srv://qs.service.consul", "srv://_qs._tcp.service.consul",
           "qs.service.consul:" + std::to_string(port.port())}) {
    SCOPED_TRACE(name);
    ProxyOptions options = ColdProxy();
    options.upstreams = {name};
    options.security.insecure = true;  // A DNS name is not known to be loopback.
    options.discovery = agent.discovery();
    ProxyHost& proxy = *proxies.emplace_back(&deployment.AddProxy(options));
    EXPECT_TRUE(Eventually([&] { return KnownReplicas(proxy) == addresses; }));
    EXPECT_TRUE(ReadsRight(*proxy, 0));
  }

  registrations.pop_back();
  addresses.erase(*addresses.rbegin());
  for (ProxyHost* proxy : proxies) {
    EXPECT_TRUE(Eventually([&] { return KnownReplicas(*proxy) == addresses; }));
  }

  agent.Kill();
  for (ProxyHost* proxy : proxies) {
    proxy->Restart();
    EXPECT_EQ(KnownReplicas(*proxy), addresses);
    EXPECT_TRUE(ReadsRight(**proxy, 1));
  }
}

TEST_F(Consul, AnUnhealthyInstanceIsNotListed) {
  const ConsulAgent agent("a");
  Deployment deployment;
  ReplicaHost& replica = deployment.AddReplica({.node = SmallNode()});
  std::atomic<bool> healthy = true;
  const auto root = Register(agent, "qs", deployment.root().address());
  const auto other = Register(agent, "qs", replica.address(), [&] { return healthy.load(); });
  ProxyOptions options = ColdProxy();
  options.upstreams = {"consul://qs"};
  options.discovery = agent.discovery();
  ProxyHost& proxy = deployment.AddProxy(options);

  for (const bool state : {true, false, true}) {
    healthy = state;
    EXPECT_TRUE(Eventually([&] { return KnownReplicas(proxy).size() == (state ? 2 : 1); }));
  }
  EXPECT_TRUE(other->status().ok());
}

// Site 0 has the root. Every site has three replicas and four proxies. A node registers once for
// each site, under the address that has that site's delay.
class ThreeSites : public Consul {
 protected:
  static constexpr int kKeys = 200;
  static constexpr ReadOptions kUncached = {.timeout = kPatience, .fill_cache = false};
  static constexpr int kDelayMillis[3][3] = {{0, 15, 60}, {15, 0, 25}, {60, 25, 0}};

  struct Site {
    std::optional<ConsulAgent> agent;
    std::vector<ReplicaHost*> replicas;
    std::vector<ProxyHost*> proxies;
  };

  void Build() {
    for (int s = 0; s < 3; ++s) {
      sites_[s].agent.emplace(std::string(1, 'a' + s), s == 0 ? nullptr : &*sites_[0].agent);
    }
    Fill(*deployment_.root(), kKeys);
    Announce(0, deployment_.root().address(), deployment_.root().port());
    for (int s = 0; s < 3; ++s) {
      const std::vector<std::string> upstreams = {"consul://from-" + std::to_string(s)};
      DiscoveryOptions discovery = sites_[s].agent->discovery();
      discovery.refresh = DiscoveryOptions().refresh;  // Quicker, 21 nodes would fill a core.
      for (int i = 0; i < 3; ++i) {
        ReplicaHost& replica = *sites_[s].replicas.emplace_back(&deployment_.LaunchReplica(
            {.upstreams = upstreams, .node = SmallNode(), .discovery = discovery}));
        Announce(s, replica.address(), replica.port());
      }
      ProxyOptions options = ColdProxy();
      options.upstreams = upstreams;
      options.discovery = discovery;
      options.fetch.timeout = kPatience;
      for (int i = 0; i < 4; ++i) sites_[s].proxies.push_back(&deployment_.LaunchProxy(options));
    }
  }

  void Announce(int home, const std::string& address, uint16_t port) {
    for (int from = 0; from < 3; ++from) {
      const std::chrono::milliseconds delay(kDelayMillis[home][from]);
      const std::string seen = from == home ? address : links_.emplace_back(port, delay).address();
      site_of_[seen] = home;
      registrations_.push_back(Register(*sites_[home].agent, "from-" + std::to_string(from), seen));
    }
  }

  int SiteOfParent(const NodeStats& stats) const {
    return stats.upstream.empty() ? -1 : site_of_.at(stats.upstream);
  }

  // Slowly, since a look at the whole fleet takes the processor from the fleet.
  static bool Settles(const std::function<bool()>& condition) {
    return Eventually(
        [&] {
          absl::SleepFor(absl::Milliseconds(200));
          return condition();
        },
        absl::Minutes(2));
  }

  // For a failure's message.
  std::string Describe() const {
    std::ostringstream out;
    const auto add = [&](const NodeStats& stats) {
      out << "\n  " << RoleName(stats.position.role) << " follows site " << SiteOfParent(stats)
          << ", " << stats.replicas.size() << " replicas, " << stats.fetch_hedges << " hedges "
          << stats.upstream_error;
    };
    for (int s = 0; s < 3; ++s) {
      out << "\nsite " << s;
      for (const ReplicaHost* replica : sites_[s].replicas) add(replica->stats());
      for (const ProxyHost* proxy : sites_[s].proxies) add(proxy->stats());
    }
    return out.str();
  }

  // Whether each proxy of site `s` follows, and fetches from, only site `source`.
  bool IsServedBy(int s, int source) {
    return std::ranges::all_of(sites_[s].proxies, [&](ProxyHost* proxy) {
      const auto calls_elsewhere = [&] {
        uint64_t calls = 0;
        for (const ReplicaHealth& replica : proxy->stats().replicas) {
          calls += site_of_.at(replica.address) == source ? 0 : replica.calls;
        }
        return calls;
      };
      if (SiteOfParent(proxy->stats()) != source) return false;
      const uint64_t before = calls_elsewhere();
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(ReadsRight(**proxy, i, kUncached));
      return calls_elsewhere() == before;
    });
  }

  // Stops replicas that stay registered, as killed ones do for a while. Returns how long it takes
  // until a new write has reached every other node.
  absl::Duration Kill(const std::vector<ReplicaHost*>& victims) {
    const absl::Time start = absl::Now();
    {
      std::vector<std::jthread> stopping;
      stopping.reserve(victims.size());
      for (ReplicaHost* victim : victims) stopping.emplace_back([victim] { victim->Stop(); });
    }
    Put(*deployment_.root(), "killed", absl::FormatTime(start));
    for (const Site& site : sites_) {
      for (ProxyHost* proxy : site.proxies) deployment_.CatchUp(**proxy);
      for (ReplicaHost* replica : site.replicas) {
        if (std::ranges::count(victims, replica) == 0) deployment_.CatchUp(**replica);
      }
    }
    return absl::Now() - start;
  }

  std::array<Site, 3> sites_;
  std::list<Forwarder> links_;
  std::map<std::string, int> site_of_;
  Deployment deployment_;
  std::vector<std::unique_ptr<ConsulRegistration>> registrations_;
};

TEST_F(ThreeSites, TheFleetFindsNearPeersAndOutlivesAParentAndASite) {
  Build();
  const auto from_afar = [&](int s) {
    return std::ranges::count_if(sites_[s].replicas, [&](const ReplicaHost* replica) {
      return SiteOfParent(replica->stats()) != s;
    });
  };
  const auto knows_all = [](ProxyHost* proxy) { return KnownReplicas(*proxy).size() == 10; };
  // Each site's log crosses to it once.
  ASSERT_TRUE(Settles([&] {
    return std::ranges::count(deployment_.root().stats().tree, false, &TreeNode::lost) == 22 &&
           from_afar(0) == 0 && from_afar(1) == 1 && from_afar(2) == 1;
  })) << Describe();
  for (int s = 0; s < 3; ++s) {
    ASSERT_TRUE(Settles([&] {
      return std::ranges::all_of(sites_[s].proxies, knows_all) && IsServedBy(s, s);
    })) << s
        << Describe();
  }

  std::atomic<uint64_t> reads = 0;
  std::atomic<int64_t> slowest_millis = 0;
  const std::jthread reader([&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i, ++reads) {
      const absl::Time start = absl::Now();
      EXPECT_TRUE(ReadsRight(**sites_[i % 3].proxies[i / 3 % 4], i % kKeys, kUncached));
      slowest_millis =
          std::max(slowest_millis.load(), absl::ToInt64Milliseconds(absl::Now() - start));
    }
  });

  ReplicaHost* parent = *std::ranges::find_if(sites_[1].replicas, [&](const ReplicaHost* replica) {
    return SiteOfParent(replica->stats()) != 1;
  });
  const absl::Duration after_parent = Kill({parent});
  parent->Start();

  const absl::Duration after_site = Kill(sites_[2].replicas);
  EXPECT_TRUE(Settles([&] { return IsServedBy(2, 1); }));
  for (ReplicaHost* replica : sites_[2].replicas) replica->Start();
  EXPECT_TRUE(Settles([&] { return IsServedBy(2, 2); }));

  EXPECT_GT(reads, 0);
  std::printf(
      "every node current again: %s after a parent, %s after a site; %s reads, the slowest %s ms\n",
      absl::FormatDuration(after_parent).c_str(), absl::FormatDuration(after_site).c_str(),
      std::to_string(reads).c_str(), std::to_string(slowest_millis).c_str());
}

}  // namespace
}  // namespace qs::test
