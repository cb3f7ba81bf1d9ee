// Serving nodes over gRPC, to followers and clients.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/listener.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs {

struct ServerOptions {
  // "host:port", where port 0 picks a free one, or "unix:PATH", which only its owner can open.
  std::string listen = {};
  Security security = {};
  // Snapshots being sent at once; further followers try again later.
  int max_snapshots = 4;
  // For all of those together.
  uint64_t snapshot_bytes_per_second = uint64_t{512} << 20;
  // Followers, watchers and other calls in progress. Each takes a thread.
  int max_calls = 2048;
  Logger log = {};
};

// Thread-safe. A node that closes before its server answers Unavailable. Connections are limited as
// <qs/listener.h> says.
class Server {
 public:
  // Serves `node` as the default database. Fails if the address is in use or, as
  // AccessPolicy::Open does, if `security` is too weak for it.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options, Node& node);

  // Serves several databases, by name, on one address.
  static absl::StatusOr<std::unique_ptr<Server>> Start(
      const ServerOptions& options, const std::map<std::string, Node*>& databases);

  // Shuts down with one second of grace.
  virtual ~Server() = default;

  // The address that was bound, in the form that clients take.
  virtual const std::string& address() const = 0;

  // The standard gRPC health service says "serving" while this is true, as it is at the start, and
  // Health() is OK.
  virtual void SetServing(bool serving) = 0;

  // Unavailable, with the cause, while a node is damaged, connections are being refused or
  // `max_calls` are in progress. An upstream's outage, or a disk that takes no writes, is no cause.
  virtual absl::Status Health() = 0;
  virtual ListenerStats Stats() = 0;

  // Stops accepting calls and ends log streams, waits and watches, the last with their cursor.
  // Other calls get `grace` to finish. Blocks until all have ended.
  virtual void Shutdown(absl::Duration grace) = 0;
};

}  // namespace qs
