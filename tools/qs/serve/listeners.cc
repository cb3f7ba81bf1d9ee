#include "serve/listeners.h"

#include <functional>
#include <utility>

#include "absl/time/clock.h"
#include "http/session.h"
#include "serve/nodes.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {

absl::StatusOr<std::unique_ptr<NetServer>> StartListener(std::string_view protocol,
                                                         const NetServerOptions& options,
                                                         SessionFactory new_session) {
  QS_ASSIGN_OR_RETURN(auto server, NetServer::Start(options, std::move(new_session)));
  Log(LogLevel::kInfo, fmt::format("{} listening on {}", protocol, server->listener().address()));
  return server;
}

absl::StatusOr<std::unique_ptr<NetServer>> StartAdmin(const Settings& settings,
                                                      AdminRoutes& admin) {
  if (settings.admin_listen.empty()) return nullptr;
  QS_ASSIGN_OR_RETURN(auto server,
                      StartListener("admin",
                                    {.listen = settings.admin_listen,
                                     .socket = kAdminListener.SocketIn(settings),
                                     .max_connections = 128,
                                     .for_probes = true},
                                    HttpSessions({std::bind_front(&AdminRoutes::Handle, &admin)})));
  admin.AddListener("admin", server->listener(), /*for_probes=*/true);
  return server;
}

NetServerOptions HttpOptions(const Settings& settings, const ListenerSettings& listener) {
  return {.listen = settings.*listener.address,
          .socket = listener.SocketIn(settings),
          .tls = ListenerSecurity(settings).tls,
          .request_timeout = settings.http_request_timeout,
          .max_connections = settings.http_max_connections,
          .buffer_limit_bytes = settings.http_unsent_limit_bytes};
}

absl::Time AwaitDrain(const Settings& settings) {
  Log(LogLevel::kInfo, fmt::format("draining for {}; a second signal exits at once",
                                   absl::FormatDuration(settings.shutdown_drain)));
  absl::SleepFor(settings.shutdown_drain);
  return absl::Now() + settings.shutdown_grace;
}

}  // namespace qs::program
