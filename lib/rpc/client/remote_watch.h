// A Client's watcher. It moves between the servers by itself, and needs no thread of its own.
#pragma once

#include <memory>

#include "lib/db/stored.h"
#include "lib/rpc/client/failover.h"

namespace qs::internal {

// Makes no call until it is asked for an event.
std::unique_ptr<EventSource> OpenRemoteWatch(std::shared_ptr<Failover> servers,
                                             const WatchOptions& options);

}  // namespace qs::internal
