// A trace dealt round-robin to a site's proxies, and where each request is answered.
#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "bench/proxy/proxy.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"

namespace qs::bench {
namespace {

constexpr size_t kProxies = 8;
constexpr size_t kRelays = 3;

ProxyOptions WithRoomFor(const Synthetic& data, double share) {
  ProxyOptions options = WithoutWindow();
  const auto bytes = static_cast<double>(data.keys * (kKeyBytes + data.value_bytes));
  options.cache.soft_limit_bytes = static_cast<uint64_t>(share * bytes);
  // A replay outruns eviction, and must not get a larger cache for that.
  options.cache.hard_limit_bytes = options.cache.soft_limit_bytes * 5 / 4;
  options.node.hot_table_bytes = 0;  // It would be a second cache.
  return options;
}

uint64_t Sum(const std::vector<std::unique_ptr<Proxy>>& proxies, uint64_t NodeStats::*counter) {
  uint64_t sum = 0;
  for (const auto& proxy : proxies) sum += Must(proxy->Stats()).*counter;
  return sum;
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

  for (size_t i = 0; i < trace.size(); ++i) {
    const Record record = data.At(trace[i]);
    const std::optional<Entry> entry = Must(proxies[i % kProxies]->Get(record.key));
    Require(entry && entry->value == record.value, "a proxy gave a wrong answer");
  }
  const uint64_t at_replica = Sum(relays, &NodeStats::fetched_keys) +
                              Sum(proxies, &NodeStats::fetched_keys) -
                              Sum(proxies, &NodeStats::fetched_from_relays);
  const auto percent = [&](uint64_t count) { return 100 * Ratio(count, trace.size()); };
  fmt::print("{:<9} proxy {:5.2f}%  relay {:5.2f}%  replica {:5.2f}% ({} fetches)  prefetched {}\n",
             name, 100 - percent(Sum(proxies, &NodeStats::misses)),
             percent(Sum(relays, &NodeStats::relay_hits)), percent(at_replica), at_replica,
             Sum(proxies, &NodeStats::prefetched_keys));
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
