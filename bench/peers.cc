#include "bench/peers.h"

#include <lmdb.h>

#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "bench/measure.h"
#include "rocksdb/cache.h"
#include "rocksdb/db.h"
#include "rocksdb/filter_policy.h"
#include "rocksdb/table.h"
#include "rocksdb/utilities/checkpoint.h"
#include "rocksdb/version.h"

namespace qs::bench {
namespace {

void CheckRocksDb(const rocksdb::Status& status) {
  if (!status.ok()) throw std::runtime_error("RocksDB: " + status.ToString());
}

void CheckLmdb(int code) {
  if (code != MDB_SUCCESS) throw std::runtime_error(std::string("LMDB: ") + mdb_strerror(code));
}

MDB_val View(std::string_view bytes) { return {bytes.size(), const_cast<char*>(bytes.data())}; }

}  // namespace

RocksDb::RocksDb(const std::string& dir, size_t cache_bytes) {
  rocksdb::BlockBasedTableOptions table;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.data_block_index_type = rocksdb::BlockBasedTableOptions::kDataBlockBinaryAndHash;
  table.block_cache = rocksdb::NewLRUCache(cache_bytes);
  rocksdb::Options options;
  options.create_if_missing = true;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kLZ4Compression;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.memtable_whole_key_filtering = true;
  options.level_compaction_dynamic_level_bytes = true;
  options.avoid_flush_during_recovery = true;  // A reopened database is as its load left it.
#if ROCKSDB_MAJOR >= 10
  CheckRocksDb(rocksdb::DB::Open(options, dir, &db_));
#else
  rocksdb::DB* db = nullptr;
  CheckRocksDb(rocksdb::DB::Open(options, dir, &db));
  db_.reset(db);
#endif
  Settle();
}

RocksDb::~RocksDb() = default;

void RocksDb::Load(const Synthetic& data) {
  constexpr size_t kBatchBytes = size_t{1} << 20;
  rocksdb::WriteBatch batch;
  for (const uint32_t number : data.LoadOrder()) {
    const Record record = data.At(number);
    CheckRocksDb(batch.Put(record.key, record.value));
    if (batch.GetDataSize() < kBatchBytes) continue;
    CheckRocksDb(db_->Write({}, &batch));
    batch.Clear();
  }
  CheckRocksDb(db_->Write({}, &batch));
  Settle();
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

void RocksDb::Settle() {
  const auto idle = [&] {
    for (const char* property : {"rocksdb.num-immutable-mem-table", "rocksdb.compaction-pending",
                                 "rocksdb.num-running-compactions"}) {
      uint64_t count = 0;
      if (!db_->GetIntProperty(property, &count) || count > 0) return false;
    }
    return true;
  };
  Require(Eventually(3600, idle), "RocksDB is still compacting after an hour");
}

Lmdb::Lmdb(const std::string& dir) {
  constexpr size_t kMapBytes = size_t{256} << 30;  // Address space, not disk.
  std::filesystem::create_directories(dir);
  MDB_env* env = nullptr;
  CheckLmdb(mdb_env_create(&env));
  env_.reset(env, mdb_env_close);
  CheckLmdb(mdb_env_set_mapsize(env, kMapBytes));
  CheckLmdb(mdb_env_open(env, dir.c_str(), 0, 0600));
}

void Lmdb::Load(const Synthetic& data) {
  constexpr size_t kTransactionKeys = 100'000;
  for (size_t next = 0; next < data.keys;) {
    MDB_txn* begun = nullptr;
    CheckLmdb(mdb_txn_begin(env_.get(), nullptr, 0, &begun));
    std::unique_ptr<MDB_txn, decltype(&mdb_txn_abort)> transaction(begun, mdb_txn_abort);
    MDB_dbi table = 0;
    CheckLmdb(mdb_dbi_open(begun, nullptr, 0, &table));
    do {
      const Record record = data.At(next);
      MDB_val key = View(record.key);
      MDB_val value = View(record.value);
      CheckLmdb(mdb_put(begun, table, &key, &value, MDB_APPEND));
    } while (++next < data.keys && next % kTransactionKeys != 0);
    CheckLmdb(mdb_txn_commit(transaction.release()));
  }
}

void Lmdb::MapEveryPage() const {
  const Transaction read = BeginRead();
  MDB_cursor* cursor = nullptr;
  CheckLmdb(mdb_cursor_open(read.transaction_.get(), read.table_, &cursor));
  for (MDB_val key, value; mdb_cursor_get(cursor, &key, &value, MDB_NEXT) == MDB_SUCCESS;) {
  }
  mdb_cursor_close(cursor);
}

Lmdb::Transaction Lmdb::BeginRead() const {
  MDB_txn* begun = nullptr;
  CheckLmdb(mdb_txn_begin(env_.get(), nullptr, MDB_RDONLY, &begun));
  Transaction read;
  read.transaction_.reset(begun, mdb_txn_abort);
  CheckLmdb(mdb_dbi_open(begun, nullptr, 0, &read.table_));
  return read;
}

bool Lmdb::Transaction::operator()(std::string_view key) const {
  MDB_val wanted = View(key);
  MDB_val value;
  const int code = mdb_get(transaction_.get(), table_, &wanted, &value);
  if (code == MDB_NOTFOUND) return false;
  CheckLmdb(code);
  return true;
}

}  // namespace qs::bench
