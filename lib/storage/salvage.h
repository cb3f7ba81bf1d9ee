// Saves what is left of damaged data into a new generation.
#pragma once

#include <cstdint>
#include <memory>

#include "lib/storage/database.h"
#include "qs/recovery.h"

namespace qs::internal {

// Makes the directory a root's, and sets the damaged data aside. Fills all of the report but its
// cause.
absl::StatusOr<RepairReport> Salvage(const std::shared_ptr<Directory>& directory,
                                     const EngineOptions& options, uint64_t min_generation);

}  // namespace qs::internal
