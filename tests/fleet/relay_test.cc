// The shared cache tier.
#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "tests/fleet/fleet.h"

namespace qs::test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

constexpr int kKeys = 120;

// Its misses never run out.
ProxyOptions ValuelessProxy() {
  ProxyOptions options = ColdProxy();
  options.cache.soft_limit_bytes = options.cache.hard_limit_bytes = 1;
  return options;
}

class Relays : public ::testing::Test {
 protected:
  void SetUp() override { Fill(*deployment_.root(), kKeys); }

  ProxyHost& AddRelay(ProxyOptions options = ColdProxy()) {
    relays_.push_back(&deployment_.AddProxy(std::move(options)));
    return *relays_.back();
  }

  ProxyHost& AddLeaf(ProxyOptions options = ColdProxy()) {
    for (const ProxyHost* relay : relays_) options.relays.push_back(relay->address());
    return deployment_.AddProxy(options);
  }

  // A leaf goes round a relay that the machine starves. This one cannot, for want of a replica.
  ProxyHost& AddDependentLeaf(ProxyOptions options = ColdProxy()) {
    options.replicas = {nobody_.address()};
    return AddLeaf(std::move(options));
  }

  // The relay that `leaf` asks for each key. A key is left out if a relay of `relays_` was set
  // aside while it was read, which moves that relay's keys.
  std::map<int, std::string> Owners(const ProxyHost& leaf) const {
    const auto errors = [this](const std::vector<ReplicaHealth>& peers) {
      std::optional<uint64_t> sum = 0;  // None while one is set aside.
      for (const ProxyHost* relay : relays_) {
        const ReplicaHealth& peer =
            *std::ranges::find(peers, relay->address(), &ReplicaHealth::address);
        sum = sum && peer.healthy ? std::optional(*sum + peer.errors) : std::nullopt;
      }
      return sum;
    };
    std::map<int, std::string> owners;
    for (int i = 0; i < kKeys && !HasFailure(); ++i) {
      std::vector<ReplicaHealth> before;
      EXPECT_TRUE(Eventually([&] { return errors(before = leaf.stats().replicas).has_value(); }));
      EXPECT_TRUE(ReadsRight(*leaf, i, {.fill_cache = false})) << i;
      const std::vector<ReplicaHealth> after = leaf.stats().replicas;
      if (errors(after) != errors(before)) continue;
      for (size_t peer = 0; peer < after.size(); ++peer) {
        if (after[peer].relay && after[peer].calls > before[peer].calls)
          owners[i] = after[peer].address;
      }
    }
    return owners;
  }

  uint64_t Sum(uint64_t NodeStats::*counter) const {
    uint64_t sum = 0;
    for (const ProxyHost* relay : relays_) sum += relay->stats().*counter;
    return sum;
  }

  static void ReadAll(const ProxyHost& proxy) {
    for (int i = 0; i < kKeys; ++i) EXPECT_TRUE(ReadsRight(*proxy, i)) << i;
  }

  const ReservedPort nobody_;
  Deployment deployment_;
  std::vector<ProxyHost*> relays_;
};

TEST_F(Relays, ASiteFetchesEachValueOnceAndItsRelaysShareTheKeys) {
  constexpr int kRounds = 200;
  constexpr int kKeysARound = 40;
  Fill(*deployment_.root(), kRounds * kKeysARound);
  for (int i = 0; i < 3; ++i) AddRelay();
  const std::vector<ProxyHost*> leaves = {&AddLeaf(), &AddLeaf(), &AddLeaf()};
  // A relay that the machine starves is gone round, so the count is taken in a round without that.
  const auto detours = [&] {
    uint64_t count = 0;
    for (const ProxyHost* leaf : leaves) {
      for (const ReplicaHealth& peer : leaf->stats().replicas) {
        count += peer.relay ? peer.errors : peer.calls;
      }
    }
    return count;
  };
  const auto all_healthy = [&] {
    return std::ranges::all_of(leaves, [](const ProxyHost* leaf) {
      return std::ranges::all_of(leaf->stats().replicas, &ReplicaHealth::healthy);
    });
  };

  for (int round = 0; round < kRounds; ++round) {
    const uint64_t detours_before = detours();
    ASSERT_TRUE(Eventually(all_healthy));
    const uint64_t fetched_before = Sum(&NodeStats::fetched_keys);
    {
      std::vector<std::jthread> readers;
      readers.reserve(leaves.size());
      for (const ProxyHost* leaf : leaves) {
        readers.emplace_back([leaf, first = round * kKeysARound] {
          for (int i = first; i < first + kKeysARound; ++i) EXPECT_TRUE(ReadsRight(**leaf, i));
        });
      }
    }
    if (detours() != detours_before) continue;
    EXPECT_EQ(Sum(&NodeStats::fetched_keys) - fetched_before, kKeysARound);
    for (const ProxyHost* relay : relays_) EXPECT_GT(relay->stats().fetched_keys, 0);
    return;
  }
  FAIL() << "every round went round a relay";
}

TEST_F(Relays, ADeadRelayIsSkippedAndOnlyItsShareMoves) {
  for (int i = 0; i < 3; ++i) AddRelay();
  const std::map<int, std::string> before = Owners(AddLeaf());
  ProxyHost& leaf = AddLeaf();
  const std::string dead = relays_.back()->address();
  relays_.back()->Stop();
  relays_.pop_back();

  int moved = 0;
  int stayed = 0;
  for (const auto& [key, owner] : Owners(leaf)) {
    if (!before.contains(key)) continue;
    EXPECT_TRUE(owner == before.at(key) || before.at(key) == dead) << key;
    ++(owner == before.at(key) ? stayed : moved);
  }
  EXPECT_GT(moved, 0);
  EXPECT_GT(stayed, 0);
}

TEST_F(Relays, AFrozenRelayIsGoneRound) {
  Forwarder link(AddRelay().port());
  ProxyOptions options = ColdProxy();
  options.relays = {link.address()};
  ProxyHost& leaf = deployment_.AddProxy(options);
  EXPECT_TRUE(ReadsRight(*leaf, 0));
  link.Freeze();
  ReadAll(leaf);
}

TEST_F(Relays, ARelayAtAnotherIndexGivesTheExactVersion) {
  RootHost& root = deployment_.root();
  Forwarder relay_link(root.port());
  ProxyOptions behind = ColdProxy();
  behind.upstreams = {relay_link.address()};
  behind.replicas = {root.address()};
  const Index first = Put(*root, "key", "first");
  ProxyHost& relay = AddRelay(behind);
  EXPECT_EQ(Must(relay->Get("key")), (Entry{"first", first}));

  relay_link.Cut();
  const Index second = Put(*root, "key", "second");
  ProxyHost& leaf = AddDependentLeaf();
  const auto old = Must(leaf->GetSnapshot());
  EXPECT_EQ(Must(leaf->Get("key", {.fill_cache = false})), (Entry{"second", second}));
  EXPECT_EQ(Must(relay->Get("key")), (Entry{"first", first}));

  const Index third = Put(*root, "key", "third");
  relay_link.Restore();
  deployment_.CatchUp(*relay);
  EXPECT_EQ(Must(old->Get("key")), (Entry{"second", second}));
  EXPECT_EQ(Must(relay->Get("key")), (Entry{"third", third}));
  EXPECT_EQ(relay.stats().relay_misses, 2);
}

TEST_F(Relays, RelaysThatNameEachOtherAndThemselvesCannotLoop) {
  AddRelay();
  AddRelay();
  for (ProxyHost* relay : relays_) {
    relay->options.relays = {relays_[0]->address(), relays_[1]->address()};
    // Not even when they are wrongly listed as replicas too.
    relay->options.replicas = relay->options.relays;
    relay->options.replicas.push_back(deployment_.root().address());
    relay->Restart();
  }
  for (const ProxyHost* relay : relays_) ReadAll(*relay);
  EXPECT_LE(Sum(&NodeStats::relay_hits) + Sum(&NodeStats::relay_misses), 2 * kKeys);
}

TEST_F(Relays, AValueCrossesEveryTierCompressed) {
  const std::string text = Text(200'000, 1);
  Put(*deployment_.root(), "page", text);
  ProxyHost& relay = AddRelay();
  ProxyHost& leaf = AddDependentLeaf();
  EXPECT_EQ(Must(leaf->Get("page"))->value, text);
  const uint64_t compressed = deployment_.root().stats().encode_output_bytes;
  EXPECT_EQ(relay.stats().fetched_bytes, compressed);
  EXPECT_EQ(leaf.stats().fetched_bytes, compressed);
  EXPECT_EQ(relay.stats().decodes, 0);
  EXPECT_EQ(leaf.stats().decodes, 1);
}

TEST_F(Relays, OneProxysMissWarmsANeighbourThatPrefetches) {
  ProxyHost& relay = AddRelay();
  ProxyOptions prefetching = ColdProxy();
  prefetching.prefetch = true;
  ProxyHost& neighbour = AddLeaf(prefetching);
  ProxyHost& bystander = AddLeaf();
  ProxyHost& leaf = AddDependentLeaf(ValuelessProxy());
  // The neighbour hears only of the misses after it first asked for them.
  ASSERT_TRUE(
      Eventually([&] { return ReadsRight(*leaf, 0) && neighbour.stats().prefetched_keys > 0; }));
  ReadAll(leaf);
  ASSERT_TRUE(Eventually([&] { return neighbour.stats().prefetched_keys == kKeys; }));

  relay.Stop();
  deployment_.root().StopServing();
  ReadAll(neighbour);
  EXPECT_EQ(bystander.stats().fetched_keys, 0);
}

TEST_F(Relays, PrefetchedValuesDoNotDisplaceOnesThatWereRead) {
  constexpr int kCold = 400;
  Batch batch;
  for (int i = 0; i < kCold; ++i) batch.Put(Key("cold", i), RandomBytes(2000, i));
  Must(deployment_.root()->Write(batch));
  ProxyHost& relay = AddRelay();
  ProxyOptions small = ColdProxy();
  small.prefetch = true;
  small.cache.soft_limit_bytes = 100'000;
  ProxyHost& neighbour = AddLeaf(small);
  ProxyHost& leaf = AddLeaf(ValuelessProxy());
  ASSERT_TRUE(
      Eventually([&] { return neighbour.stats().window_first_index > neighbour->index(); }));
  ReadAll(neighbour);

  // Until several times the cache's free room has been prefetched and evicted.
  int next = 0;
  ASSERT_TRUE(Eventually([&] {
    Must(leaf->Get(Key("cold", next++ % kCold)));
    return neighbour.stats().evictions >= 10;
  }));
  relay.Stop();
  deployment_.root().StopServing();
  ReadAll(neighbour);
}

TEST_F(Relays, ATraceparentReachesTheDebugLogOfEveryHop) {
  constexpr const char* kTrace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
  static std::mutex mu;
  static std::vector<std::string> lines;  // Static, since the nodes outlive the test's body.
  const auto logging = [](const std::string& name) {
    NodeOptions node = SmallNode();
    node.log = [name](LogLevel level, std::string_view line) {
      const std::lock_guard lock(mu);
      if (level == LogLevel::kDebug) lines.push_back(name + " " + std::string(line));
    };
    return node;
  };
  ReplicaHost& replica = deployment_.AddReplica({.node = logging("replica")});
  ProxyOptions options = ColdProxy();
  options.upstreams = {replica.address()};
  options.node = logging("relay");
  AddRelay(options);
  options.node = logging("leaf");
  const auto client = deployment_.Connect(AddDependentLeaf(options).address());

  EXPECT_TRUE(ReadsRight(*client, 0, {.traceparent = "00-not\nvalid"}));
  EXPECT_TRUE(ReadsRight(*client, 1, {.traceparent = kTrace}));
  const std::lock_guard lock(mu);
  for (const std::string name : {"leaf", "relay", "replica"}) {
    EXPECT_THAT(lines, Contains(HasSubstr(name + " traceparent=" + kTrace)));
  }
  EXPECT_THAT(lines, ::testing::Each(HasSubstr(kTrace)));
}

}  // namespace
}  // namespace qs::test
