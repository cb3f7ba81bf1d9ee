// Batch::RequireUnchanged: whether a write since some index has changed a key under a prefix.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "lib/storage/database.h"

namespace qs::internal {

// Aborted if one has, or if the database can no longer tell. No commit may run meanwhile.
absl::Status CheckPrefixUnchanged(const Database& database, std::string_view prefix, Index since);

}  // namespace qs::internal
