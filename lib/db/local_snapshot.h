// Snapshots of a local node.
#pragma once

#include <memory>

#include "lib/db/core.h"
#include "lib/db/stored.h"

namespace qs::internal {

// For a server, which passes values on as they are stored.
absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenSnapshot(const std::shared_ptr<Core>& core,
                                                             const ReadOptions& options);
absl::StatusOr<std::unique_ptr<Snapshot>> OpenDecodedSnapshot(Core& core,
                                                              const ReadOptions& options);

}  // namespace qs::internal
