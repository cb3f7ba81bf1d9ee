// The key filter as a hint file, which spares a restart from reading every key.
#pragma once

#include <optional>

#include "lib/db/read_cache.h"
#include "lib/storage/database.h"

namespace qs::internal {

// It lacks only the keys that were logged after `index`.
struct SavedFilter {
  KeyFilter::Contents contents;
  Index index = 0;

  // None unless the file is whole and belongs to the database's history.
  static std::optional<SavedFilter> Load(const Database& database, ReadCache& cache);
  // Keys may be entering the filter meanwhile.
  absl::Status Save(const Database& database) const;
};

}  // namespace qs::internal
