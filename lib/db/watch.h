// Watching a local node: its contents from a snapshot, then its log.
#pragma once

#include <memory>

#include "lib/db/core.h"
#include "lib/db/stored.h"

namespace qs::internal {

// Does no work until asked for an event, and then waits for the node to be ready.
std::unique_ptr<EventSource> OpenWatch(std::shared_ptr<Core> core, const WatchOptions& options);

}  // namespace qs::internal
