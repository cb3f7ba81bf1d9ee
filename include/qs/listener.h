// Accepting connections without starving the process of file descriptors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "qs/node.h"

namespace qs {

// Who may connect to a unix socket. By default, only the user that serves it.
struct SocketAccess {
  uint32_t mode = 0600;    // Connecting takes the permission to write.
  std::string group = {};  // By name or number. Empty leaves the group that a new file gets.
};

struct ListenerOptions {
  // "host:port", where port 0 picks a free one, or "unix:PATH".
  std::string listen = {};
  // Callers are to speak TLS. One that sends plain text is refused.
  bool tls = false;
  size_t max_connections = SIZE_MAX;
  // For health probes: a few connections that get through while other listeners are refusing.
  bool for_probes = false;
  // Each cause of a refusal is logged at most once in ten seconds.
  Logger log = {};
  SocketAccess socket = {};
};

struct ListenerStats {
  uint64_t connections = 0;
  uint64_t refused_connections = 0;  // At a limit.
  uint64_t refused_credentials = 0;  // Tokens, certificates, and plain text where TLS is needed.
};

// How Server accepts connections, for hosts that serve the data over a protocol of their own.
//
// All the listeners of a process together hold at most five eighths of its limit on open files, and
// leave the last sixteenth free whatever holds the rest. Those that are opened here hold at most
// half of the limit, so that gRPC keeps a share. A connection past a limit is closed as it arrives.
// Thread-safe.
class Listener {
 public:
  // Takes over `socket`, which does not block. It counts as a connection until it is closed.
  using Handler = std::function<void(int socket, const std::string& peer)>;

  // Fails if the address is in use.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const ListenerOptions& options);
  // Stops.
  virtual ~Listener() = default;

  // The address that was bound, in the form that clients take.
  virtual const std::string& address() const = 0;

  // Call it once. `handler` runs on the listener's own thread, and must not block.
  virtual absl::Status Start(Handler handler) = 0;
  // Gives up the address. The handler is not called again.
  virtual void Stop() = 0;

  // Unavailable, with the cause, while a new connection would be refused.
  virtual absl::Status Health() = 0;
  virtual ListenerStats Stats() = 0;

  // Counts and logs a caller that the protocol turned away. `cause` must not vary with the caller.
  virtual void ReportRefusedCredentials(std::string_view caller, std::string_view cause) = 0;
};

}  // namespace qs
