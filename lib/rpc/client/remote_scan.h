// A scan of a node in another process.
#pragma once

#include <cstdint>
#include <memory>

#include "lib/db/stored.h"
#include "lib/rpc/client/remote_node.h"

namespace qs::internal {

// `snapshot` is the server's name for one, or 0 for the current data.
absl::StatusOr<std::unique_ptr<ItemSource>> OpenRemoteScan(std::shared_ptr<RemoteNode> node,
                                                           const ScanOptions& options,
                                                           uint64_t snapshot);

}  // namespace qs::internal
