// Publishes a root's or replica's data to an archive.
#pragma once

#include <memory>

#include "lib/archive/bucket.h"
#include "lib/node/core.h"
#include "qs/archive.h"

namespace qs::internal {

// Add it before whatever commits, so that it stops after that and can publish the last entries.
std::unique_ptr<Component> NewArchiver(Core& core, std::shared_ptr<Bucket> bucket,
                                       const ArchiveOptions& options);

}  // namespace qs::internal
