// What RocksDB keeps for the whole process: static objects and thread pools.
#pragma once

#include "absl/status/status.h"

namespace qs::internal {

// Has RocksDB construct the static objects that it would otherwise construct on first use. An exit
// handler that is registered afterwards runs before any of them is destroyed.
void ConstructRocksDbStatics();

// Call before opening a database. RocksDB throws, or terminates the process, if it cannot start a
// thread in the midst of its work, so this starts its pools and checks that it can start the rest.
absl::Status StartRocksDbThreads();

}  // namespace qs::internal
