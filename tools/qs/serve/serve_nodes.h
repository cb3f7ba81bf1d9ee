// What qs serve runs for roots, replicas and proxies.
#pragma once

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "serve/resolve.h"

namespace qs::program {

// Opens the databases and their listeners, serves until `stop`, and then drains.
absl::Status ServeNodes(const ResolvedSettings& resolved, const absl::Notification& stop);

}  // namespace qs::program
