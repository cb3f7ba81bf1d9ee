// Closes the nodes that are still open when the process exits. RocksDB's static objects are
// destroyed before any of the host's that are older, and a database cannot work or close without
// them.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "lib/db/core.h"

namespace qs::internal {

// Call first in whatever opens a database, and hold the result until that is closed again or
// given to CloseAtExit. An exit waits for it.
absl::StatusOr<std::shared_ptr<void>> BeginStorageUse();

void CloseAtExit(const std::shared_ptr<Core>& core);

}  // namespace qs::internal
