// Snapshots of a local node.
#pragma once

#include <memory>

#include "lib/db/core.h"
#include "lib/db/stored.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenSnapshot(const std::shared_ptr<Core>& core,
                                                             const ReadOptions& options);

}  // namespace qs::internal
