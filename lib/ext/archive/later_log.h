// Finding what an archive holds beyond its CURRENT. There is some if CURRENT was put back, or if a
// publisher was killed before it could write the next one.
#pragma once

#include <optional>

#include "lib/ext/archive/source.h"

namespace qs::internal {

// Reads CURRENT, and adds to it the later log that continues it. Without `until`, it fails with
// FailedPrecondition if that still does not reach the archive's newest object.
absl::StatusOr<ArchiveSource::Current> PollWithLaterLog(ArchiveSource& source,
                                                        std::optional<Index> until,
                                                        const CancellationToken& cancellation);

}  // namespace qs::internal
