// How a root gets its data when it cannot just apply the next entries of the log in etcd.
#pragma once

#include "lib/db/core.h"
#include "lib/ext/etcd/etcd_log.h"

namespace qs::internal {

// Copies from another root what the node lacks or, with `snapshot`, everything. Nothing else may
// apply entries meanwhile. `reason` starts the error if there is nowhere to copy from.
absl::Status CopyFromPeer(Core& core, EtcdLog& etcd_log, const EtcdLog::State& state,
                          const EtcdLog::Root& self, const Security& security,
                          const absl::Status& reason, bool snapshot);

}  // namespace qs::internal
