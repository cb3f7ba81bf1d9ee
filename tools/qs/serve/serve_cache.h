// What qs serve runs for the read cache of an archive.
#pragma once

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "serve/resolve.h"

namespace qs::program {

// Serves until `stop`, and then drains. A cache has no gRPC, so both listen and http-listen speak
// HTTP.
absl::Status ServeCache(const ResolvedSettings& resolved, const absl::Notification& stop);

}  // namespace qs::program
