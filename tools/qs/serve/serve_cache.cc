#include "serve/serve_cache.h"

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "http/session.h"
#include "net/server.h"
#include "qs/qs.h"
#include "serve/admin_routes.h"
#include "serve/cache_routes.h"
#include "serve/listeners.h"
#include "serve/nodes.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {

absl::Status ServeCache(const ResolvedSettings& resolved, const absl::Notification& stop) {
  const Settings& settings = resolved.databases.begin()->second;
  AdminRoutes admin(resolved);
  std::unique_ptr<NetServer> admin_server;
  std::vector<std::unique_ptr<NetServer>> servers;
  std::unique_ptr<ArchiveCache> cache;
  std::list<CacheRoutes> routes;
  // The listeners stop before what they call is destroyed.
  const absl::Cleanup stop_listening = [&] {
    if (admin_server) admin_server->FinishShutdown(absl::Now());
    admin.Stop();
    for (const auto& server : servers) server->FinishShutdown(absl::Now());
  };

  QS_ASSIGN_OR_RETURN(admin_server, StartAdmin(settings, admin));
  std::vector<std::string> names;
  names.reserve(resolved.databases.size());
  for (const auto& [name, database] : resolved.databases) names.push_back(name);
  QS_ASSIGN_OR_RETURN(
      cache, ArchiveCache::Open({settings.dir, settings.archive, names, settings.cache_limit_bytes,
                                 settings.archive_poll, Log}));
  for (const ListenerSettings& listener : {kMainListener, kHttpListener}) {
    const std::string& listen = settings.*listener.address;
    if (listen.empty()) continue;
    QS_ASSIGN_OR_RETURN(auto access, AccessPolicy::Open(listen, ListenerSecurity(settings)));
    routes.emplace_back(*cache, settings.archive, std::move(access),
                        std::bind_front(&AdminRoutes::Observe, &admin));
    QS_ASSIGN_OR_RETURN(
        auto server,
        StartListener("HTTP", HttpOptions(settings, listener),
                      HttpSessions({std::bind_front(&CacheRoutes::Handle, &routes.back())})));
    admin.AddListener(servers.empty() ? "cache" : "http", server->listener());
    servers.push_back(std::move(server));
  }
  admin.SetServing(*cache);
  Log(LogLevel::kInfo, fmt::format("caching {} in {}", settings.archive, settings.dir));

  stop.WaitForNotification();
  admin.SetDraining();
  const absl::Time deadline = AwaitDrain(settings);
  for (const auto& server : servers) server->BeginShutdown();
  cache->ReleaseLongPolls();
  for (const auto& server : servers) server->FinishShutdown(deadline);
  return absl::OkStatus();
}

}  // namespace qs::program
