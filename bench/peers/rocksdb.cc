#include "bench/peers/rocksdb.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

#include "bench/support/measure.h"
#include "lib/storage/opened_db.h"
#include "lib/util/coding.h"
#include "rocksdb/cache.h"
#include "rocksdb/db.h"
#include "rocksdb/filter_policy.h"
#include "rocksdb/table.h"
#include "rocksdb/utilities/checkpoint.h"

namespace qs::bench {
namespace {

void CheckRocksDb(const rocksdb::Status& status) {
  if (!status.ok()) throw std::runtime_error("RocksDB: " + status.ToString());
}

std::vector<const Batch::Operation*> Sorted(const Batch& batch) {
  std::vector<const Batch::Operation*> puts;
  puts.reserve(batch.operations().size());
  for (const Batch::Operation& put : batch.operations()) puts.push_back(&put);
  std::ranges::sort(puts, {}, &Batch::Operation::key);
  return puts;
}

void Commit(rocksdb::DB& db, rocksdb::WriteBatch& writes) {
  rocksdb::WriteOptions options;
  options.sync = true;
  CheckRocksDb(db.Write(options, &writes));
}

}  // namespace

RocksDb::RocksDb(const std::string& dir, size_t cache_bytes, size_t row_cache_bytes) {
  rocksdb::BlockBasedTableOptions table;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.data_block_index_type = rocksdb::BlockBasedTableOptions::kDataBlockBinaryAndHash;
  table.block_cache = rocksdb::NewLRUCache(cache_bytes - row_cache_bytes);
  rocksdb::Options options;
  options.create_if_missing = true;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kLZ4Compression;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.memtable_whole_key_filtering = true;
  options.level_compaction_dynamic_level_bytes = true;
  options.avoid_flush_during_recovery = true;  // A reopened database is as its load left it.
  options.create_missing_column_families = true;
  options.max_background_jobs = 4;
  options.max_write_buffer_number = 4;
  options.bytes_per_sync = size_t{1} << 20;
  if (row_cache_bytes > 0) options.row_cache = rocksdb::NewLRUCache(row_cache_bytes);
  const std::vector<rocksdb::ColumnFamilyDescriptor> families = {
      {rocksdb::kDefaultColumnFamilyName, options}, {"history", options}, {"log", options}};
  internal::OpenedDb db = nullptr;
  CheckRocksDb(rocksdb::DB::Open(options, dir, families, &families_, &db));
  db_ = std::unique_ptr<rocksdb::DB>(std::exchange(db, nullptr));
  Settle();
}

RocksDb::~RocksDb() {
  for (rocksdb::ColumnFamilyHandle* family : families_) {
    db_->DestroyColumnFamilyHandle(family).PermitUncheckedError();
  }
}

void RocksDb::Write(const Batch& batch) {
  rocksdb::WriteBatch writes;
  for (const Batch::Operation* put : Sorted(batch)) CheckRocksDb(writes.Put(put->key, *put->value));
  Commit(*db_, writes);
}

void RocksDb::WriteWithRecords(const Batch& batch, bool overwrites) {
  std::string index;
  internal::PutFixed(index, ++index_);
  rocksdb::WriteBatch writes;
  std::string entry;
  for (const Batch::Operation* put : Sorted(batch)) {
    if (overwrites) {
      rocksdb::PinnableSlice old;
      CheckRocksDb(db_->Get({}, families_[0], put->key, &old));
      CheckRocksDb(writes.Put(families_[1], put->key + index, old));
    }
    CheckRocksDb(writes.Put(put->key, *put->value));
    internal::PutBytes(entry, put->key);
    internal::PutBytes(entry, *put->value);
  }
  CheckRocksDb(writes.Put(families_[2], index, entry));
  Commit(*db_, writes);
}

void RocksDb::CopyTo(const std::string& dir) {
  rocksdb::Checkpoint* created = nullptr;
  CheckRocksDb(rocksdb::Checkpoint::Create(db_.get(), &created));
  const std::unique_ptr<rocksdb::Checkpoint> checkpoint(created);
  CheckRocksDb(checkpoint->CreateCheckpoint(dir, /*log_size_for_flush=*/UINT64_MAX));
}

void RocksDb::Compact() { CheckRocksDb(db_->CompactRange({}, nullptr, nullptr)); }

bool RocksDb::Contains(std::string_view key) const {
  static const rocksdb::ReadOptions kOptions;
  rocksdb::PinnableSlice value;
  const rocksdb::Status status = db_->Get(kOptions, db_->DefaultColumnFamily(), key, &value);
  if (status.IsNotFound()) return false;
  CheckRocksDb(status);
  return true;
}

bool RocksDb::Copy(std::string_view key, std::string& value) const {
  static const rocksdb::ReadOptions kOptions;
  const rocksdb::Status status = db_->Get(kOptions, key, &value);
  if (status.IsNotFound()) return false;
  CheckRocksDb(status);
  return true;
}

RocksDb::Cursor RocksDb::NewCursor() const {
  return {std::shared_ptr<rocksdb::Iterator>(db_->NewIterator({}))};
}

size_t RocksDb::Cursor::Read(std::string_view start, bool reverse, size_t most,
                             Record& item) const {
  reverse ? it->SeekForPrev(start) : it->Seek(start);
  if (reverse && it->Valid() && it->key() == start) it->Prev();
  size_t count = 0;
  for (; it->Valid(); reverse ? it->Prev() : it->Next()) {
    item.key.assign(it->key().ToStringView());
    item.value.assign(it->value().ToStringView());
    if (++count == most) break;
  }
  CheckRocksDb(it->status());
  return count;
}

void RocksDb::Settle() {
  const auto idle = [&] {
    for (const char* property : {"rocksdb.num-immutable-mem-table", "rocksdb.compaction-pending",
                                 "rocksdb.num-running-compactions"}) {
      uint64_t count = 0;
      if (!db_->GetAggregatedIntProperty(property, &count) || count > 0) return false;
    }
    return true;
  };
  Require(Eventually(3600, idle), "RocksDB is still compacting after an hour");
}

}  // namespace qs::bench
