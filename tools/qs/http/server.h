// HTTP/1.1 over TCP, TLS or a Unix socket. It knows nothing of routes.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "http/message.h"
#include "qs/listener.h"
#include "qs/security.h"

namespace qs::program {

struct HttpServerOptions {
  std::string listen = {};  // "host:port" or "unix:PATH".
  TlsOptions tls = {};      // On if it has a certificate.
  // For a request's head to arrive, and on a new connection for the handshake too.
  absl::Duration request_timeout = absl::Seconds(5);
  // Beyond this, connections are closed as they arrive.
  size_t max_connections = 1024;
  bool for_probes = false;  // As in ListenerOptions.
  // Of large bodies that clients have yet to take. One that would pass it becomes a 503, unless it
  // is the only one.
  size_t max_unsent_bytes = size_t{128} << 20;
};

// One thread carries every connection. It takes GET and HEAD, without a body.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const HttpServerOptions& options,
                                                           HttpHandler handler);
  // Responders must not be called after this.
  virtual ~HttpServer() = default;

  // The address that was bound.
  virtual const std::string& address() const = 0;
  // For its health and its figures.
  virtual Listener& listener() = 0;

  // Stops accepting and closes idle connections. The others close after their response.
  virtual void BeginShutdown() = 0;
  // Waits for those, cutting them off at `deadline`. The handler is not called again.
  virtual void FinishShutdown(absl::Time deadline) = 0;
};

}  // namespace qs::program
