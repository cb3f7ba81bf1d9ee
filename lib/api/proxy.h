// A proxy: it holds every key but only some values. It keeps those of recent writes (the sliding
// window) and of recent reads (LRU), and fetches any other from a replica, at the index of its key.
#pragma once

#include <memory>

#include "lib/api/common_parts.h"
#include "lib/proxy/evictor.h"
#include "lib/proxy/relay.h"
#include "lib/proxy/value_cache.h"

namespace qs::internal {

struct ProxyPeers {
  std::unique_ptr<PeerSet> upstreams;
  std::unique_ptr<PeerSet> replicas;
  std::unique_ptr<PeerSet> relays;
};

struct ProxyParts final : CommonParts {
  ProxyParts(Core& core, const ProxyOptions& options, ProxyPeers peers,
             std::unique_ptr<RecencyTracker> tracker);
  static ProxyParts& Of(const Proxy& proxy) {
    return static_cast<ProxyParts&>(CommonParts::Of(proxy));
  }

  // The relay and the prefetcher stop after the cache, which ends the fetches that they wait for.
  std::vector<Component*> components() override {
    return {self_repair.get(), &filter_builder, retention.get(), &evictor,     &relay_server,
            prefetcher.get(),  &values,         follower.get(),  &table_keeper};
  }
  FetchServer* relay() override { return &relay_server; }

  Evictor evictor;
  ValueCache values;
  Relay relay_server;
  const std::unique_ptr<Prefetcher> prefetcher;  // Null unless the options ask for it.
};

}  // namespace qs::internal
