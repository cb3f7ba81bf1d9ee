// An archive as an upstream: its objects become the frames that a live parent would send.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lib/db/core.h"
#include "lib/ext/archive/source.h"
#include "lib/replication/link.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<Link>> DialArchive(const ArchiveSourceOptions& options);

// Fills an empty replica that has no upstream, as of `index` or the archive's newest.
absl::Status LoadArchive(std::shared_ptr<ArchiveSource> source, std::optional<Index> index,
                         Core& core);

}  // namespace qs::internal
