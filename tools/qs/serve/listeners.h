// Starting and draining listeners, which is the same for nodes and for the cache of an archive.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "net/server.h"
#include "serve/admin_routes.h"
#include "serve/settings.h"

namespace qs::program {

// Also logs the address that it has bound, after the name of `protocol`.
absl::StatusOr<std::unique_ptr<NetServer>> StartListener(std::string_view protocol,
                                                         const NetServerOptions& options,
                                                         SessionFactory new_session);

// Returns null if the settings ask for no admin listener.
absl::StatusOr<std::unique_ptr<NetServer>> StartAdmin(const Settings& settings, AdminRoutes& admin);

NetServerOptions HttpOptions(const Settings& settings, const ListenerSettings& listener);

// Sleeps for shutdown-drain, in which load balancers notice that the process is no longer ready.
// Returns the time by which the last requests must have finished.
absl::Time AwaitDrain(const Settings& settings);

}  // namespace qs::program
