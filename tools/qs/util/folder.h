// Listing a folder.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace qs::program {

// The names that somebody put into a folder, in order. So lost+found is left out, and a missing
// folder has none.
absl::StatusOr<std::vector<std::string>> NamesIn(const std::string& folder);

}  // namespace qs::program
