// What RocksDB keeps for the whole process: static objects and thread pools.
#pragma once

#include <memory>

#include "absl/status/status.h"

namespace rocksdb {
class Env;
}

namespace qs::internal {

// Has RocksDB construct the static objects that it would otherwise construct on first use. An exit
// handler that is registered afterwards runs before any of them is destroyed.
void ConstructRocksDbStatics();

// Call before opening a database. RocksDB throws, or terminates the process, if it cannot start a
// thread in the midst of its work, so this starts its pool and checks that it can start the rest.
absl::Status StartRocksDbThreads();

// Returns `env` with its flushes and compactions moved to qs's storage pool. The threads of
// RocksDB's own pools never end, and those pools belong to the host if it uses RocksDB too.
std::unique_ptr<rocksdb::Env> WithStoragePool(std::unique_ptr<rocksdb::Env> env);

}  // namespace qs::internal
