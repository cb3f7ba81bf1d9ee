// Learning which names have left a folder, without listing it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "util/descriptor.h"

namespace qs::program {

// Uses inotify, so on a network file system it sees only what this host does. Not thread-safe.
class RemovedNames {
 public:
  // One that watches nothing.
  RemovedNames() = default;
  explicit RemovedNames(const std::string& folder);

  // The names that were deleted, renamed or replaced since the last call. Returns none if any name
  // may have been, because the kernel refused the watch or its queue of events overflowed.
  std::optional<std::vector<std::string>> Take();

 private:
  Descriptor events_;
};

}  // namespace qs::program
