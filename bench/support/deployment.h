// A root, a replica and proxies in this process, joined by gRPC on loopback TCP with a token.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "bench/support/data.h"
#include "bench/support/measure.h"
#include "qs/proxy.h"
#include "qs/replica.h"
#include "qs/server.h"
#include "qs/store.h"

namespace qs::bench {

inline constexpr Role kRoles[] = {Role::kRoot, Role::kReplica, Role::kProxy};

// Gives `write` the records, or the first `count`, in a random order and in batches of about 1 MiB.
// Returns the seconds spent in it.
double TimeBatches(const Synthetic& data, const std::function<void(const Batch&)>& write,
                   size_t count = SIZE_MAX);
double Load(Writer& root, const Synthetic& data);
void Load(Writer& root, std::span<const Record> records);

// Times each lookup, and checks its answer.
void TimeReads(Node& node, std::span<const Probe> probes, Samples& samples);

// A token file in `dir`, made if it is missing.
Security TokenIn(const std::filesystem::path& dir);

// The folder of `dir` that is named after the role, with no upstream.
std::unique_ptr<Node> OpenAlone(const std::filesystem::path& dir, Role role);

// Reads `keys` in batches, so that a proxy holds their values. All must exist.
void Fetch(Reader& reader, std::span<const std::string> keys);

// Each node has a folder in `dir`, and goes on from what that holds. Options' directories,
// upstreams and security are filled in here.
class Deployment {
 public:
  explicit Deployment(std::filesystem::path dir, StoreOptions options = {});

  // Each returns a node that has caught up. A proxy without upstreams follows the started replica.
  std::unique_ptr<Replica> OpenReplica(const std::string& folder, ReplicaOptions options);
  Replica& StartReplica(ReplicaOptions options = {});
  std::unique_ptr<Proxy> OpenProxy(const std::string& folder, ProxyOptions options);

  std::unique_ptr<Server> Serve(Node& node) const;
  // Waits until `node` has all that the root has.
  void CatchUp(Node& node) const;

  Store& root() { return *root_; }
  bool has_replica() const { return replica_ != nullptr; }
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
