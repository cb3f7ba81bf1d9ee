// One memory budget, divided between hot tables and RocksDB.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/util/mutex.h"

namespace rocksdb {
class Cache;
class WriteBufferManager;
}  // namespace rocksdb

namespace qs::internal {

// The block cache has nearly all that is not reserved, and write buffers are charged to it.
// Thread-safe.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  explicit MemoryPool(size_t bytes);

  // Takes `bytes` out of the budget for as long as the result lives.
  absl::StatusOr<std::shared_ptr<void>> Reserve(size_t bytes);

  const std::shared_ptr<rocksdb::Cache>& block_cache() const { return block_cache_; }
  const std::shared_ptr<rocksdb::WriteBufferManager>& write_buffers() const {
    return write_buffers_;
  }

 private:
  const size_t bytes_;
  const std::shared_ptr<rocksdb::Cache> block_cache_;
  const std::shared_ptr<rocksdb::WriteBufferManager> write_buffers_;
  Mutex mu_;
  size_t reserved_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace qs::internal
