// Publishes a root's or replica's data to an archive.
#pragma once

#include <memory>

#include "lib/db/core.h"
#include "lib/ext/archive/bucket.h"
#include "qs/archive.h"

namespace qs::internal {

std::unique_ptr<Component> NewArchiver(Core& core, std::shared_ptr<Bucket> bucket,
                                       const ArchiveOptions& options);

}  // namespace qs::internal
