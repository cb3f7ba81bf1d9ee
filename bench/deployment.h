// A root, a replica and proxies in this process, joined by gRPC on loopback TCP with a token.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "bench/data.h"
#include "qs/proxy.h"
#include "qs/replica.h"
#include "qs/server.h"
#include "qs/store.h"

namespace qs::bench {

// Both write batches of about 1 MiB. Generated records go in a random order.
void Load(Store& store, std::span<const Record> records);
void Load(Store& store, const Synthetic& data);

// Reads `keys` in batches, so that a proxy holds their values. All must exist.
void Fetch(Reader& reader, std::span<const std::string> keys);

// Each node has a folder in `dir`, and goes on from what that holds. Options' directories,
// upstreams and security are filled in here.
class Deployment {
 public:
  explicit Deployment(std::filesystem::path dir, StoreOptions options = {});

  // Both return a node that has caught up. A proxy follows the replica.
  Replica& StartReplica(ReplicaOptions options = {});
  std::unique_ptr<Proxy> OpenProxy(const std::string& folder, ProxyOptions options);

  std::unique_ptr<Server> Serve(Node& node) const;
  // Waits until `node` has all that the root has.
  void CatchUp(Node& node) const;

  Store& root() { return *root_; }
  Replica& replica() { return *replica_; }
  const std::string& root_address() const { return root_server_->address(); }
  const std::string& replica_address() const { return replica_server_->address(); }

 private:
  std::filesystem::path dir_;
  Security security_;
  std::unique_ptr<Store> root_;
  std::unique_ptr<Server> root_server_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Server> replica_server_;
};

// A proxy that holds only the values that were read through it.
inline ProxyOptions WithoutWindow() { return {.cache = {.window = absl::ZeroDuration()}}; }

// A replica whose Compact() leaves nothing but the current values.
inline ReplicaOptions WithoutHistory() {
  return {.retention = {.history = absl::ZeroDuration(), .log_age = absl::Seconds(1)}};
}

}  // namespace qs::bench
