// One memory budget, divided between hot tables and RocksDB.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/mutex.h"

namespace rocksdb {
class Cache;
class WriteBufferManager;
}  // namespace rocksdb

namespace qs::internal {

// RocksDB has all that hot tables are not using, and never less than it needs. Write buffers are
// charged to its block cache. Thread-safe.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  // One hot table's part of the budget. Thread-safe.
  class Share {
   public:
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { Leave(); }

    // The most that the table can ever be allowed.
    size_t capacity() const { return capacity_; }
    // Takes the table's size, and returns the size that it may have now. That falls when another
    // table, which has less than this one, needs room.
    size_t Report(size_t used_bytes);
    // The table cannot give memory back. So others get only what it leaves, and it leaves each of
    // them half of an equal part.
    void KeepsMemory();
    // The size of the database's files, whose indexes and filters RocksDB needs room for.
    void set_disk_bytes(uint64_t bytes);
    // Gives the share back for good.
    void Leave();

   private:
    friend class MemoryPool;
    Share(std::shared_ptr<MemoryPool> pool, size_t capacity, bool fixed)
        : pool_(std::move(pool)), capacity_(capacity), fixed_(fixed) {}

    const std::shared_ptr<MemoryPool> pool_;
    const size_t capacity_;
    const bool fixed_;
    // Guarded by the pool's lock.
    size_t used_bytes_ = 0;
    uint64_t disk_bytes_ = 0;
    bool keeps_memory_ = false;
  };

  explicit MemoryPool(size_t bytes);

  // With `fixed_bytes`, exactly that much is set aside. Other tables divide what is left.
  absl::StatusOr<std::unique_ptr<Share>> NewShare(std::optional<size_t> fixed_bytes);
  // For a table whose memory comes on top of the budget.
  std::unique_ptr<Share> NewShareOnTop(size_t bytes) {
    return std::unique_ptr<Share>(new Share(shared_from_this(), bytes, /*fixed=*/true));
  }

  const std::shared_ptr<rocksdb::Cache>& block_cache() const { return block_cache_; }
  const std::shared_ptr<rocksdb::WriteBufferManager>& write_buffers() const {
    return write_buffers_;
  }

 private:
  size_t FixedBytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  size_t LimitOf(const Share& share) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ResizeRocksDb() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t bytes_;
  const std::shared_ptr<rocksdb::Cache> block_cache_;
  const std::shared_ptr<rocksdb::WriteBufferManager> write_buffers_;
  Mutex mu_;
  std::vector<const Share*> shares_ ABSL_GUARDED_BY(mu_);
  size_t rocksdb_bytes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
