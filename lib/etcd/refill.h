// How a root gets its data when it cannot just apply the next entries of the log in etcd.
#pragma once

#include "lib/etcd/ledger.h"
#include "lib/node/core.h"

namespace qs::internal {

// Copies from another root what the node lacks or, with `snapshot`, everything. Nothing else may
// apply entries meanwhile. `reason` starts the error if there is nowhere to copy from.
absl::Status Refill(Core& core, Ledger& ledger, const Ledger::State& state,
                    const Ledger::Root& self, const Security& security, const absl::Status& reason,
                    bool snapshot);

}  // namespace qs::internal
