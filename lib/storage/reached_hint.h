// A second copy of the position in the sync record of damaged data. That record may be the only
// sign that writes are missing, so losing it too would let the data open at an earlier index.
#pragma once

#include <cstdint>

#include "lib/storage/directory.h"

namespace qs::internal {

// Saves it durably, if the disk allows.
void SaveReachedHint(const Directory& directory, const Directory::Newest& damaged);

// The lowest position if data directory `number` has no such hint.
ReachedPosition LoadReachedHint(const Directory& directory, uint64_t number);

}  // namespace qs::internal
