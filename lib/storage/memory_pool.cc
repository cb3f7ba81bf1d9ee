#include "lib/storage/memory_pool.h"

#include <rocksdb/cache.h>
#include <rocksdb/memory_allocator.h>
#include <rocksdb/write_buffer_manager.h>

#include <algorithm>

#include "lib/util/block_pool.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"

#if __has_include(<rocksdb/advanced_cache.h>)  // Where RocksDB 8 moved the class Cache.
#include <rocksdb/advanced_cache.h>
#endif

namespace qs::internal {
namespace {

constexpr size_t kFewestWriteBufferBytes = size_t{8} << 20;

// A sixteenth is left for freed memory that is waiting to be used again or given back.
size_t CacheBytes(size_t unreserved) { return unreserved - unreserved / 16; }

// The allocator is the only place that sees a block's size before the block is read.
class BlockAllocator final : public rocksdb::MemoryAllocator {
 public:
  explicit BlockAllocator(size_t idle_bytes) : pool_(idle_bytes) {}

  const char* Name() const override { return "qs"; }

  void* Allocate(size_t size) override {
    constexpr size_t kLargeBlockBytes = size_t{128} << 10;
    if (size > kLargeBlockBytes && ReadMeter::Current() != nullptr) {
      ReadMeter::Current()->NeedBlock(size);
    }
    return pool_.Allocate(size);
  }
  void Deallocate(void* block) override { pool_.Free(block); }
  size_t UsableSize(void* /*block*/, size_t size) const override {
    return BlockPool::Footprint(size);
  }

 private:
  BlockPool pool_;
};

std::shared_ptr<rocksdb::Cache> NewBlockCache(size_t bytes) {
  rocksdb::LRUCacheOptions options;
  options.capacity = CacheBytes(bytes);
  // The blocks that write buffers push out are wanted again after the next flush.
  options.memory_allocator = std::make_shared<BlockAllocator>(bytes / 8);
  return rocksdb::NewLRUCache(options);
}

}  // namespace

MemoryPool::MemoryPool(size_t bytes)
    : bytes_(bytes),
      block_cache_(NewBlockCache(bytes)),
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
  block_cache_->SetCapacity(CacheBytes(bytes_ - reserved_));
  return std::shared_ptr<void>(this, [self = shared_from_this(), bytes](void*) {
    MutexLock lock(self->mu_);
    self->reserved_ -= bytes;
    self->block_cache_->SetCapacity(CacheBytes(self->bytes_ - self->reserved_));
  });
}

}  // namespace qs::internal
