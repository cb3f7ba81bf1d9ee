// Scans of a local node.
#pragma once

#include <memory>

#include "lib/db/core.h"
#include "lib/db/pinned_view.h"
#include "lib/db/stored.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<ItemSource>> OpenScan(const std::shared_ptr<Core>& core,
                                                     const ScanOptions& options);
// In all of these, a page that fails because a value could not be fetched can be asked for again.
std::unique_ptr<ItemSource> ScanView(std::shared_ptr<PinnedView> view, const ScanOptions& options);
// For a caller that will read the whole range, so the pages are full from the first on.
std::unique_ptr<ItemSource> ScanView(std::shared_ptr<Core> core, View view,
                                     const ScanOptions& options);

}  // namespace qs::internal
