// What a change of root does to a directory: a new generation starts, or an old one is set aside.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "lib/storage/database.h"

namespace qs::internal {

// Makes the database that of a sole root, above every generation that its directory knows of.
absl::Status StartGeneration(Database& database, uint64_t min_generation);

// Durably keeps the writes that `old` has and `next` lacks in a new folder of the node's directory.
// Returns a line for the operator, which is empty if there are no such writes.
absl::StatusOr<std::string> SetAside(Database& old, const Lineage& next);

// The same for a replica, in bounded space: only from the log, and in at most eight folders.
absl::StatusOr<std::string> SetAsideFromLog(const Database& old, const Lineage& next);

}  // namespace qs::internal
