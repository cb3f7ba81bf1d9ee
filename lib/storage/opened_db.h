#pragma once

#include <rocksdb/version.h>

#include <memory>

namespace rocksdb {
class DB;
}

namespace qs::internal {

// What DB::Open fills in, which depends on RocksDB's version. Either way the caller owns the
// database, and takes it with `std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr))`.
#if ROCKSDB_MAJOR >= 11
using OpenedDb = std::unique_ptr<rocksdb::DB>;
#else
using OpenedDb = rocksdb::DB*;
#endif

}  // namespace qs::internal
