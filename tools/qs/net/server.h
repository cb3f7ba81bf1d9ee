// A listener for any protocol: accepting, TLS, limits and draining.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "net/session.h"
#include "qs/listener.h"
#include "qs/security.h"

namespace qs::program {

struct NetServerOptions {
  std::string listen = {};  // "host:port" or "unix:PATH".
  SocketAccess socket = {};
  TlsOptions tls = {};  // On if it has a certificate.
  // For a request to arrive, and on a new connection for the handshake too.
  absl::Duration request_timeout = absl::Seconds(5);
  // Beyond this, connections are closed as they arrive.
  size_t max_connections = 1024;
  bool for_probes = false;  // As in ListenerOptions.
  // For large requests that are arriving, and large replies that clients have yet to take.
  size_t buffer_limit_bytes = size_t{128} << 20;
  // Called on the server's thread, at least once a second.
  std::function<void()> on_tick = {};
};

// One thread carries every connection.
class NetServer {
 public:
  static absl::StatusOr<std::unique_ptr<NetServer>> Start(const NetServerOptions& options,
                                                          SessionFactory new_session);
  virtual ~NetServer() = default;

  // For its address, its health and its figures.
  virtual Listener& listener() = 0;

  // Gives up the address and closes idle connections. The others close after their reply.
  virtual void BeginShutdown() = 0;
  // Waits for those, cutting them off at `deadline`. No session is left afterwards.
  virtual void FinishShutdown(absl::Time deadline) = 0;
};

}  // namespace qs::program
