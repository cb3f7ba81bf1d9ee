#include "lib/storage/rocksdb_globals.h"

#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "lib/storage/memory_pool.h"
#include "lib/storage/tuning.h"
#include "lib/util/thread.h"

namespace qs::internal {
namespace {

// Stands in for the default Env's pools, so that it starts no thread.
class NoThreads final : public rocksdb::EnvWrapper {
 public:
  using EnvWrapper::EnvWrapper;
  void IncBackgroundThreadsIfNeeded(int /*number*/, Priority /*priority*/) override {}
};

rocksdb::DBOptions UsualOptions() {
  return TuneDatabase({.memory = std::make_shared<MemoryPool>(0)});
}

}  // namespace

void ConstructRocksDbStatics() {
  const std::unique_ptr<rocksdb::Env> memory(rocksdb::NewMemEnv(rocksdb::Env::Default()));
  NoThreads env(memory.get());
  rocksdb::Options options(UsualOptions(), {});
  options.env = &env;
  rocksdb::BlockBasedTableOptions table;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.cache_usage_options.options_overrides[rocksdb::CacheEntryRole::kBlockBasedTableReader] = {};
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));

  // Opening a database that does not exist fails, but only after it has made the shared timer.
#if ROCKSDB_MAJOR >= 11
  std::unique_ptr<rocksdb::DB> never;
#else
  rocksdb::DB* never = nullptr;
#endif
  rocksdb::DB::Open(options, "/missing", &never).PermitUncheckedError();

  rocksdb::SstFileWriter writer(rocksdb::EnvOptions(), options);
  if (writer.Open("/table").ok() && writer.Put("key", "value").ok() && writer.Finish().ok()) {
    rocksdb::SstFileReader(options).Open("/table").PermitUncheckedError();
  }
}

absl::Status StartRocksDbThreads() {
  const rocksdb::DBOptions options = UsualOptions();
  // RocksDB gives a quarter of its jobs to flushes, and the rest to compactions.
  const int flushes = std::max(1, options.max_background_jobs / 4);
  try {
    for (const auto& [priority, threads] :
         {std::pair(rocksdb::Env::HIGH, flushes),
          std::pair(rocksdb::Env::LOW, options.max_background_jobs - flushes)}) {
      options.env->IncBackgroundThreadsIfNeeded(threads, priority);
      // After a failure, only a job makes a pool start the threads that it lacks.
      options.env->Schedule([](void* /*nothing*/) {}, nullptr, priority);
    }
  } catch (const std::system_error& error) {
    return ThreadError(error);
  }
  // The opening thread is one of those that open files, and the timer takes another.
  return CheckSpareThreads(options.max_file_opening_threads);
}

}  // namespace qs::internal
