// Lets the directory of a root that has been replaced come back as a replica's.
#pragma once

#include "lib/api/open.h"

namespace qs::internal {

// Changes the role of such a directory, and refuses that of any other root if there are upstreams.
// It leaves all other directories untouched, for Open to validate.
absl::Status RejoinIfReplaced(const ReplicaOptions& options, const NodeEnvironment& environment);

}  // namespace qs::internal
