// RocksDB parses a table's block of properties before it verifies that block's checksum. One
// flipped bit there trips an assertion, and so aborts the host where RocksDB is built with those,
// as Debian's is. So qs verifies the block before RocksDB opens a table.
#pragma once

#include <string>

namespace rocksdb {
class FileSystem;
class FSRandomAccessFile;
class IOStatus;
}  // namespace rocksdb

namespace qs::internal {

// Reports corruption if the properties of `table`, which is open at `path`, fail their checksum, or
// if its footer points outside it. Other damage is left to RocksDB, which finds it unharmed.
rocksdb::IOStatus VerifyProperties(rocksdb::FileSystem& files, const std::string& path,
                                   const rocksdb::FSRandomAccessFile& table);

}  // namespace qs::internal
