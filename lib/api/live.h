// What qs::testing needs of qs::Live.
#pragma once

#include "absl/status/status.h"

namespace qs::internal {

class Core;

// Brings every Live that reads this node up to the node's index, on the caller's thread. One whose
// watch fails is left as it is.
absl::Status SettleLives(const Core& core);

}  // namespace qs::internal
