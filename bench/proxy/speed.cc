// How long a proxy's reads take, beside a replica's and beside the network's floor.
#include <future>
#include <span>
#include <string>
#include <vector>

#include "bench/peers/empty_call.h"
#include "bench/proxy/proxy.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

Latency Print(const char* name, Samples& samples) {
  const Latency latency = samples.Summarize();
  fmt::print("{:<18} mean {:.0f} ns, p50 {:.0f}, p99 {:.0f}, p99.9 {:.0f}\n", name, latency.mean,
             latency.p50, latency.p99, latency.p999);
  return latency;
}

}  // namespace

void TailLatency(const Synthetic& data) {
  constexpr size_t kRoundProbes = 100'000;
  constexpr size_t kRounds = 30;
  const std::vector<Probe> probes = data.Mix(3 * kRounds * kRoundProbes, data.keys / 5);
  const auto round = [&](size_t number) {
    return std::span(probes).subspan(number * kRoundProbes, kRoundProbes);
  };
  const std::vector<std::string> working_set = PresentKeys(probes);

  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), data);
  Replica& replica = nodes.StartReplica(WithoutHistory());
  Check(replica.Compact());
  ProxyOptions options = WithoutWindow();
  auto proxy = nodes.OpenProxy("proxy", options);
  Fetch(*proxy, working_set);
  Check(proxy->Compact());
  // Reopened so that its memory is as cold as the replica's, and with little room to spare.
  options.cache.soft_limit_bytes = Must(proxy->Stats()).value_bytes * 5 / 4;
  proxy.reset();
  proxy = nodes.OpenProxy("proxy", options);

  // The two take turns, so that a noisy moment falls on both. The first third warms them up.
  Samples warm_up;
  Samples on_replica;
  Samples on_proxy;
  for (size_t i = 0; i < 2 * kRounds; ++i) {
    TimeReads(replica, round(i), i < kRounds ? warm_up : on_replica);
    TimeReads(*proxy, round(i), i < kRounds ? warm_up : on_proxy);
  }
  const NodeStats idle = Must(proxy->Stats());
  fmt::print("{} of {} values cached; {} misses\n", working_set.size(), data.keys, idle.misses);
  const Latency replica_latency = Print("replica", on_replica);
  const Latency proxy_latency = Print("proxy", on_proxy);
  fmt::print("the proxy's p99.9 is {:.2f} of the replica's\n",
             proxy_latency.p999 / replica_latency.p999);

  // Another thread reads keys at random, which keeps pushing the proxy over its soft limit.
  auto churn = std::async(std::launch::async, [&] {
    constexpr uint64_t kPasses = 3;
    const std::vector<uint32_t> order = Shuffled(data.keys, /*seed=*/0);
    size_t next = 0;
    const auto evicted_enough = [&] {
      std::vector<std::string> keys(64);
      for (std::string& key : keys) key = data.Key(order[next++ % order.size()]);
      Fetch(*proxy, keys);
      return Must(proxy->Stats()).eviction_passes >= idle.eviction_passes + kPasses;
    };
    Require(Eventually(60, evicted_enough), "the proxy did not evict");
  });
  Samples evicting;
  for (size_t i = 0; churn.wait_for(std::chrono::seconds(0)) != std::future_status::ready; ++i) {
    TimeReads(*proxy, round(i % (3 * kRounds)), evicting);
  }
  churn.get();
  Print("proxy, evicting", evicting);
  fmt::print("{} values evicted meanwhile\n", Must(proxy->Stats()).evictions - idle.evictions);
}

void MissLatency() {
  constexpr size_t kRoundCalls = 500;
  const Synthetic data = {.keys = 20'000, .value_bytes = 500};
  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), data);
  nodes.StartReplica();
  const auto proxy = nodes.OpenProxy("proxy", WithoutWindow());
  const std::function<void()> empty_call = StartEmptyCalls();

  Samples misses;
  Samples empty_calls;
  const std::vector<Probe> probes = data.Uniform(data.keys, data.keys);
  for (size_t at = 0; at < probes.size(); at += kRoundCalls) {
    TimeReads(*proxy, std::span(probes).subspan(at, kRoundCalls), misses);
    for (size_t i = 0; i < kRoundCalls; ++i) empty_calls.Time(empty_call);
  }
  Require(Must(proxy->Stats()).misses == probes.size(), "not every read was a miss");
  const Latency miss = Print("miss", misses);
  const Latency floor = Print("empty gRPC call", empty_calls);
  fmt::print("a miss takes {:.2f} empty calls at the mean, {:.2f} at p50\n", miss.mean / floor.mean,
             miss.p50 / floor.p50);
}

}  // namespace qs::bench
