#include "lib/storage/memory_pool.h"

#include <rocksdb/cache.h>
#include <rocksdb/write_buffer_manager.h>

#include <algorithm>

#include "lib/base/status.h"

#if __has_include(<rocksdb/advanced_cache.h>)  // Where RocksDB 8 moved the class Cache.
#include <rocksdb/advanced_cache.h>
#endif

namespace qs::internal {
namespace {

constexpr size_t kFewestWriteBufferBytes = size_t{8} << 20;

}  // namespace

MemoryPool::MemoryPool(size_t bytes)
    : bytes_(bytes),
      block_cache_(rocksdb::NewLRUCache(bytes)),
      write_buffers_(std::make_shared<rocksdb::WriteBufferManager>(
          std::max(bytes / 4, kFewestWriteBufferBytes), block_cache_)) {}

absl::StatusOr<std::shared_ptr<void>> MemoryPool::Reserve(size_t bytes) {
  MutexLock lock(mu_);
  if (bytes > bytes_ / 2 - reserved_) {
    return absl::ResourceExhaustedError(fmt::format(
        "hot tables may take half of the memory budget of {} bytes; they have {} and this one asks "
        "for {}; lower hot_table_bytes or raise the budget",
        bytes_, reserved_, bytes));
  }
  reserved_ += bytes;
  block_cache_->SetCapacity(bytes_ - reserved_);
  return std::shared_ptr<void>(this, [self = shared_from_this(), bytes](void*) {
    MutexLock lock(self->mu_);
    self->reserved_ -= bytes;
    self->block_cache_->SetCapacity(self->bytes_ - self->reserved_);
  });
}

}  // namespace qs::internal
