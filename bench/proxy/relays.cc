// A trace dealt round-robin to a site's proxies, and where each request is answered.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <vector>

#include "bench/proxy/proxy.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"

namespace qs::bench {
namespace {

constexpr size_t kProxies = 8;
constexpr size_t kRelays = 3;
constexpr size_t kRequestsAtOnce = 32;  // As a busy host would.

ProxyOptions WithRoomFor(const Synthetic& data, double share) {
  ProxyOptions options = WithoutWindow();
  const auto bytes = static_cast<double>(data.keys * (kKeyBytes + data.value_bytes));
  options.cache.soft_limit_bytes = static_cast<uint64_t>(share * bytes);
  options.node.hot_table_bytes = 0;  // It would be a second cache.
  return options;
}

uint64_t Sum(const std::vector<std::unique_ptr<Proxy>>& proxies, uint64_t NodeStats::*counter) {
  uint64_t sum = 0;
  for (const auto& proxy : proxies) sum += Must(proxy->Stats()).*counter;
  return sum;
}

void ReadAtOnce(Proxy& proxy, const CacheOptions& cache, const Synthetic& data,
                const std::vector<uint64_t>& numbers) {
  // A replay that outran eviction would have a much larger cache.
  const auto within_limit = [&] {
    return Must(proxy.Stats()).value_bytes <= cache.soft_limit_bytes * 5 / 4;
  };
  Require(Eventually(60, within_limit), "a proxy stays above its soft limit");
  std::vector<std::string> keys;
  keys.reserve(numbers.size());
  for (const uint64_t number : numbers) keys.push_back(data.Key(number));
  const Entries found = Must(proxy.MultiGet(keys, {.timeout = absl::Minutes(1)}));
  for (size_t i = 0; i < numbers.size(); ++i) {
    Require(found.entries[i] && found.entries[i]->value == data.At(numbers[i]).value,
            "a proxy gave a wrong answer");
  }
}

// Returns the fetches that reached the replica.
uint64_t Replay(Deployment& nodes, const Synthetic& data, const std::vector<uint64_t>& trace,
                const std::string& name, size_t relay_count, bool prefetch) {
  std::vector<std::unique_ptr<Proxy>> relays;
  std::vector<std::unique_ptr<Server>> servers;
  ProxyOptions options = WithRoomFor(data, 0.01);
  options.prefetch = prefetch;
  for (size_t i = 0; i < relay_count; ++i) {
    relays.push_back(nodes.OpenProxy(fmt::format("{} relay {}", name, i), WithRoomFor(data, 0.4)));
    options.relays.push_back(servers.emplace_back(nodes.Serve(*relays.back()))->address());
  }
  std::vector<std::unique_ptr<Proxy>> proxies;
  for (size_t i = 0; i < kProxies; ++i) {
    proxies.push_back(nodes.OpenProxy(fmt::format("{} {}", name, i), options));
  }

  for (size_t start = 0; start < trace.size(); start += kProxies * kRequestsAtOnce) {
    const size_t end = std::min(start + kProxies * kRequestsAtOnce, trace.size());
    for (size_t turn = 0; turn < kProxies; ++turn) {
      std::vector<uint64_t> numbers;
      for (size_t i = start + turn; i < end; i += kProxies) numbers.push_back(trace[i]);
      ReadAtOnce(*proxies[turn], options.cache, data, numbers);
    }
  }
  const uint64_t at_replica = Sum(relays, &NodeStats::fetched_keys) +
                              Sum(proxies, &NodeStats::fetched_keys) -
                              Sum(proxies, &NodeStats::fetched_from_relays);
  const auto percent = [&](uint64_t count) { return 100 * Ratio(count, trace.size()); };
  // Of requests that come at once for one key, the first is the miss.
  const uint64_t prefetched = Sum(proxies, &NodeStats::prefetched_keys);
  const uint64_t missed = Sum(proxies, &NodeStats::fetched_keys) - prefetched;
  fmt::print("{:<9} proxy {:5.2f}%  relay {:5.2f}%  replica {:5.2f}% ({} fetches)  prefetched {}\n",
             name, 100 - percent(missed), percent(missed) - percent(at_replica),
             percent(at_replica), at_replica, prefetched);
  std::fflush(stdout);
  return at_replica;
}

}  // namespace

void RelayTiers(const std::string& trace_file, size_t requests) {
  std::vector<uint64_t> trace = ReadTrace(trace_file);
  Require(!trace.empty(), "the trace is empty");
  // Caches are sized by the keys of the whole trace, however much of it is replayed.
  const Synthetic data = {.keys = *std::max_element(trace.begin(), trace.end()) + 1,
                          .value_bytes = 300,
                          .compression = 1};
  if (requests != 0) trace.resize(std::min(requests, trace.size()));
  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), data);
  nodes.StartReplica();

  const uint64_t alone = Replay(nodes, data, trace, "alone", 0, false);
  const uint64_t shared = Replay(nodes, data, trace, "relays", kRelays, false);
  Replay(nodes, data, trace, "prefetch", kRelays, true);
  fmt::print("relays leave {:.1f}x fewer fetches of {} requests\n", Ratio(alone, shared),
             trace.size());
}

}  // namespace qs::bench
