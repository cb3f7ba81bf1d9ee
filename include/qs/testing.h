// A whole deployment inside a unit test. Link qs::testing.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/proxy.h"
#include "qs/replica.h"
#include "qs/store.h"

namespace qs::testing {

// A root with replicas and proxies: the real ones, in a temporary directory, joined without ports
// and on a clock that only AdvanceTime moves. It owns its nodes. Call the controls from one
// thread; the nodes themselves are thread-safe.
class Cluster {
 public:
  // The `dir` of every node's options is chosen by the cluster.
  static absl::StatusOr<std::unique_ptr<Cluster>> Create(StoreOptions root = {});
  virtual ~Cluster() = default;

  virtual Store& root() = 0;

  // Both return a settled node. Empty `upstreams` mean the root for a replica, and for a proxy the
  // replicas added so far, or the root if there are none.
  virtual absl::StatusOr<Replica*> AddReplica(ReplicaOptions options = {}) = 0;
  virtual absl::StatusOr<Proxy*> AddProxy(ProxyOptions options = {}) = 0;

  // What to put in `upstreams` and `replicas` to name a node.
  virtual std::string address(const Node& node) const = 0;

  // Returns when every node has applied all that can reach it, has heard a heartbeat if one can
  // reach it, and has stored, expired and evicted whatever is due.
  virtual absl::Status Settle() = 0;

  // Moves the clock that view ages, windows and retention use, then settles. Timeouts run on real
  // time.
  virtual absl::Status AdvanceTime(absl::Duration duration) = 0;

  // The node applies writes up to `index` and no later ones until it is released.
  virtual void HoldAt(const Node& node, Index index) = 0;
  virtual void Release(const Node& node) = 0;

  // Cuts or restores every connection to and from the node.
  virtual void Disconnect(const Node& node) = 0;
  virtual void Reconnect(const Node& node) = 0;

  // Drops every value, from memory and disk, window and pinned ones included.
  virtual absl::Status EvictAll(Proxy& proxy) = 0;
};

}  // namespace qs::testing
