// Serving nodes over gRPC, to followers and clients.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/listener.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs {

struct ServerOptions {
  // "host:port", where port 0 picks a free one, or "unix:PATH".
  std::string listen = {};
  Security security = {};
  // Snapshots being sent at once; further followers try again later.
  int max_snapshots = 4;
  // For all of those together.
  uint64_t snapshot_bytes_per_second = uint64_t{512} << 20;
  // Reads in progress that memory could not answer. This and the four limits below are separate, so
  // that no kind of call starves another, and writes and status calls count towards none of them.
  // Proxies' fetches are counted apart from other reads, up to the same number.
  // Writes that are waiting for the disk have a fixed bound of their own.
  int max_calls = 2048;
  Logger log = {};
  // These cost memory only. A call past its limit fails with ResourceExhausted.
  int max_followers = 4096;
  int max_watchers = 16384;
  int max_waits = 16384;
  int max_open_snapshots = 4096;  // With scanners.
  SocketAccess socket = {};
};

// One gRPC method's calls since the server started. Each request on a standing stream is a call.
struct MethodStats {
  // The upper bounds of the buckets of `latency`, whose last bucket has none.
  static constexpr std::array<int64_t, 12> kLatencyMicros = {
      25, 50, 100, 250, 500, 1'000, 2'500, 10'000, 50'000, 250'000, 1'000'000, 10'000'000};

  std::string method;  // As in "qs.v1.Data/Get".
  uint64_t calls = 0;  // That have ended.
  uint64_t in_progress = 0;
  uint64_t over_limit = 0;  // Refused at one of the limits of ServerOptions.
  std::map<absl::StatusCode, uint64_t> errors;
  std::array<uint64_t, kLatencyMicros.size() + 1> latency = {};
  absl::Duration total_latency;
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
  // `max_calls` reads are in progress. An upstream's outage, a disk that takes no writes, or one of
  // the other limits is no cause.
  virtual absl::Status Health() = 0;
  virtual ListenerStats Stats() = 0;
  // One for each method, always in the same order. A call that its caller ends counts as Cancelled.
  virtual std::vector<MethodStats> CallStats() = 0;

  // Stops accepting calls and ends log streams, waits and watches, the last with their cursor.
  // Other calls get `grace` to finish. Blocks until all have ended.
  virtual void Shutdown(absl::Duration grace) = 0;
};

}  // namespace qs
