#include "lib/storage/tuning.h"

#include <rocksdb/cache.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

#include "lib/storage/memory_pool.h"
#include "lib/storage/tables.h"
#include "lib/util/shared_threads.h"

namespace qs::internal {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

// Errors reach the host as statuses, so RocksDB's LOG file would only take disk.
class NoLog final : public rocksdb::Logger {
 public:
  NoLog() : Logger(rocksdb::InfoLogLevel::NUM_INFO_LOG_LEVELS) {}
  using Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

}  // namespace

void CompactionThrottle::Lift() {
  MutexLock lock(mu_);
  lifted_ = true;
  lifting_.NotifyAll();
}

void CompactionThrottle::Request(int64_t bytes, rocksdb::Env::IOPriority priority,
                                 rocksdb::Statistics* /*statistics*/) {
  if (priority != rocksdb::Env::IO_LOW) return;
  MutexLock lock(mu_);
  const Deadline turn = free_at_;
  free_at_ = Deadline::After(turn.remaining() + absl::Seconds(bytes) / bytes_per_second_.load());
  while (!lifted_ && lifting_.Wait(mu_, turn)) {
  }
}

rocksdb::DBOptions TuneDatabase(const EngineOptions& options) {
  rocksdb::DBOptions db;
  if (options.env != nullptr) db.env = options.env;
  db.info_log = std::make_shared<NoLog>();
  db.stats_dump_period_sec = 0;
  db.stats_persist_period_sec = 0;
  db.write_buffer_manager = options.memory->write_buffers();
  db.max_background_jobs = kStorageThreads;
  // RocksDB terminates the process if it cannot start a thread to open files or to retry on.
  db.max_file_opening_threads = 1;
  db.max_bgerror_resume_count = 0;
  db.max_total_wal_size = kMaxWriteAheadBytes;
  db.max_manifest_file_size = kMiB;
  db.allow_fallocate = false;  // It would reserve tens of megabytes for each log file.
  db.bytes_per_sync = kMiB;    // Keeps a commit's sync from waiting behind a whole table's.
  return db;
}

rocksdb::ColumnFamilyOptions TuneColumn(Column column, const EngineOptions& options) {
  rocksdb::ColumnFamilyOptions family;
  family.compression = rocksdb::kLZ4Compression;
  family.level_compaction_dynamic_level_bytes = true;
  family.write_buffer_size = 32 * kMiB;
  family.max_write_buffer_number = 4;
  // Every column of every open database holds a block, and a filter, from its first write on.
  family.arena_block_size = kMiB / 16;

  rocksdb::BlockBasedTableOptions table;
  table.block_cache = options.memory->block_cache();
  table.format_version = 5;  // The newest that RocksDB 7.8 reads.
  table.checksum = rocksdb::kXXH3;
  // Keys with a long common prefix would make an index as large as the data. So it shares prefixes,
  // and is cut into parts that come and go through the block cache, ahead of data blocks.
  table.index_block_restart_interval = 8;
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.metadata_block_size = 16 << 10;
  // The tops of indexes, and filters, stay in memory, and take their room from the block cache.
  table.cache_usage_options.options_overrides[rocksdb::CacheEntryRole::kBlockBasedTableReader] = {
      rocksdb::CacheEntryRoleOptions::Decision::kEnabled};

  if (column == Column::kData || column == Column::kValues) {
    table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
    family.table_properties_collector_factories.push_back(NewTombstoneSampler());
    family.memtable_whole_key_filtering = true;
    family.memtable_prefix_bloom_size_ratio = 0.01;
  }
  if (column == Column::kData) {
    family.optimize_filters_for_hits = true;  // The key filter has answered for absent keys.
  }
  if (column == Column::kData && options.layout->separated()) {
    // Keys are most of a proxy's disk, and are read only on a miss.
    family.compression = rocksdb::kZSTD;
    table.block_size = 8192;
    table.block_restart_interval = 32;
  } else if (column == Column::kData || column == Column::kValues) {
    table.data_block_index_type = rocksdb::BlockBasedTableOptions::kDataBlockBinaryAndHash;
  }
  if (column == Column::kValues) {
    // A compaction holds its inputs and outputs on disk together, so each is kept small.
    family.target_file_size_base = options.value_file_bytes;
    family.max_bytes_for_level_base = 4 * options.value_file_bytes;
    family.max_compaction_bytes = 4 * options.value_file_bytes;
  }
  family.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return family;
}

}  // namespace qs::internal
