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

// What RocksDB keeps of a budget whatever the hot tables want: room for write buffers, for indexes,
// and for the blocks that scans and compactions are working on.
size_t LeastForRocksDb(size_t budget) {
  return std::min(budget / 4, std::max(size_t{128} << 20, budget / 16));
}

size_t WriteBufferBytes(size_t budget, size_t rocksdb_bytes) {
  return std::max(std::min(budget / 4, rocksdb_bytes / 8 * 7), kFewestWriteBufferBytes);
}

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
      write_buffers_(std::make_shared<rocksdb::WriteBufferManager>(WriteBufferBytes(bytes, bytes),
                                                                   block_cache_)),
      rocksdb_bytes_(bytes) {}

absl::StatusOr<std::unique_ptr<MemoryPool::Share>> MemoryPool::NewShare(
    std::optional<size_t> fixed_bytes) {
  const size_t most = bytes_ - LeastForRocksDb(bytes_);
  MutexLock lock(mu_);
  if (fixed_bytes && *fixed_bytes > most - FixedBytes()) {
    return absl::ResourceExhaustedError(fmt::format(
        "hot tables may take {} of the memory budget of {} bytes; they have {} and this one asks "
        "for {}; lower hot_table_bytes or raise the budget",
        most, bytes_, FixedBytes(), *fixed_bytes));
  }
  std::unique_ptr<Share> share(
      new Share(shared_from_this(), fixed_bytes.value_or(most), fixed_bytes.has_value()));
  shares_.push_back(share.get());
  ResizeRocksDb();
  return share;
}

size_t MemoryPool::FixedBytes() const {
  size_t bytes = 0;
  for (const Share* share : shares_) bytes += share->fixed_ ? share->capacity_ : 0;
  return bytes;
}

// Max-min fairness: a table may have all that the others leave, and at least an equal part of what
// the smaller ones leave.
size_t MemoryPool::LimitOf(const Share& share) const {
  constexpr uint64_t kDiskBytesPerIndexByte = 64;
  uint64_t disk_bytes = 0;
  for (const Share* other : shares_) disk_bytes += other->disk_bytes_;
  const size_t needed = std::clamp<uint64_t>(disk_bytes / kDiskBytesPerIndexByte,
                                             LeastForRocksDb(bytes_), bytes_ / 2);
  size_t left = bytes_ - std::min(bytes_, needed + FixedBytes());
  const size_t reserve = share.keeps_memory_ ? left / std::max<size_t>(2 * shares_.size(), 1) : 0;
  std::vector<size_t> others;
  for (const Share* other : shares_) {
    if (other == &share || other->fixed_) continue;
    const size_t used = std::max(other->used_bytes_, reserve);
    if (other->keeps_memory_) {
      left -= std::min(left, used);
    } else {
      others.push_back(used);
    }
  }
  std::ranges::sort(others);
  size_t tables = others.size() + 1;
  for (const size_t used : others) left -= std::min(used, left / tables--);
  return left;
}

void MemoryPool::ResizeRocksDb() {
  size_t left = bytes_;
  for (const Share* share : shares_) {
    left -= std::min(left, share->fixed_ ? share->capacity_ : share->used_bytes_);
  }
  // A table that is in use grows and shrinks by a page all the time, which is not worth passing on.
  if (std::max(left, rocksdb_bytes_) - std::min(left, rocksdb_bytes_) <= bytes_ / 128) return;
  rocksdb_bytes_ = left;
  block_cache_->SetCapacity(CacheBytes(left));
  write_buffers_->SetBufferSize(WriteBufferBytes(bytes_, left));
}

size_t MemoryPool::Share::Report(size_t used_bytes) {
  if (fixed_) return capacity_;
  MutexLock lock(pool_->mu_);
  used_bytes_ = used_bytes;
  pool_->ResizeRocksDb();
  return pool_->LimitOf(*this);
}

void MemoryPool::Share::KeepsMemory() {
  MutexLock lock(pool_->mu_);
  keeps_memory_ = true;
}

void MemoryPool::Share::set_disk_bytes(uint64_t bytes) {
  MutexLock lock(pool_->mu_);
  disk_bytes_ = bytes;
}

void MemoryPool::Share::Leave() {
  MutexLock lock(pool_->mu_);
  std::erase(pool_->shares_, this);
  pool_->ResizeRocksDb();
}

}  // namespace qs::internal
