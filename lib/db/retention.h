// Decides how much history and log a node keeps.
#pragma once

#include <optional>

#include "lib/db/core.h"

namespace qs::internal {

// `retention` with lower limits on bytes if the disk is nearly full, and otherwise nothing.
std::optional<RetentionOptions> RetentionUnderDiskPressure(const RetentionOptions& retention,
                                                           const Database& database);

// The start of history that leaves about `bytes` of history on disk. It reads all of the history.
absl::StatusOr<Index> HistoryStartLeaving(uint64_t bytes, const Database& database,
                                          const Core& core);

// What a replica keeps once it is promoted: an age that was left at a replica's default becomes a
// root's default.
RetentionOptions RetentionOncePromoted(RetentionOptions retention);

// The directory remembers the retention that it was last opened with.
void RememberRetention(const Directory& directory, const RetentionOptions& retention);
std::optional<RetentionOptions> RecallRetention(const Directory& directory);

}  // namespace qs::internal
