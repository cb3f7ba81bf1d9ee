// The read cache behind qs::ArchiveCache.
#pragma once

#include <memory>

#include "qs/archive_cache.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<ArchiveCache>> OpenArchiveCache(const ArchiveCacheOptions& options);

}  // namespace qs::internal
