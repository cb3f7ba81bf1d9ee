// RocksDB parses a table's block of properties before it verifies that block's checksum. One
// flipped bit there trips an assertion, and so aborts the host where RocksDB is built with those,
// as Debian's is. So qs verifies the block before RocksDB opens a table.
#pragma once

#include <memory>

namespace rocksdb {
class FileSystem;
}  // namespace rocksdb

namespace qs::internal {

// Opening a table through the result reports corruption if its footer is not valid, or if its
// properties fail their checksum. RocksDB verifies the other blocks before it uses them.
std::shared_ptr<rocksdb::FileSystem> WithVerifiedProperties(
    const std::shared_ptr<rocksdb::FileSystem>& real);

}  // namespace qs::internal
