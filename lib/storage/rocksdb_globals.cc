#include "lib/storage/rocksdb_globals.h"

#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "lib/storage/memory_pool.h"
#include "lib/storage/opened_db.h"
#include "lib/storage/tuning.h"
#include "lib/util/mutex.h"
#include "lib/util/shared_threads.h"
#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal {
namespace {

// The jobs of one priority, from every database of the process. Thread-safe.
class JobQueue {
 public:
  struct Job {
    void (*run)(void*);
    void (*cancel)(void*);  // May be null.
    void* argument;
    void* tag;
  };

  // Flushes have one of the pool's threads, so that they never wait for a compaction.
  static JobQueue& Of(rocksdb::Env::Priority priority) {
    static auto* const flushes = new JobQueue(1);
    static auto* const compactions = new JobQueue(kStorageThreads - 1);
    return priority == rocksdb::Env::HIGH ? *flushes : *compactions;
  }

  int threads() const { return threads_; }

  void Add(const Job& job) {
    MutexLock lock(mu_);
    jobs_.push_back(job);
    if (running_ == threads_) return;
    ++running_;
    RunStorageJob([this] { RunOne(); });
  }

  // Returns how many jobs with this tag had yet to start.
  int Cancel(const void* tag) {
    std::vector<Job> cancelled;
    {
      MutexLock lock(mu_);
      for (const Job& job : std::exchange(jobs_, {})) {
        job.tag == tag ? cancelled.push_back(job) : jobs_.push_back(job);
      }
    }
    for (const Job& job : cancelled) {
      if (job.cancel != nullptr) job.cancel(job.argument);
    }
    return static_cast<int>(cancelled.size());
  }

 private:
  explicit JobQueue(int threads) : threads_(threads) {}

  // Only one job at a time, so that both queues move even if the pool is down to one thread.
  void RunOne() {
    mu_.Lock();
    if (!jobs_.empty()) {
      const Job job = jobs_.front();
      jobs_.pop_front();
      mu_.Unlock();
      job.run(job.argument);
      mu_.Lock();
    }
    if (jobs_.empty()) {
      --running_;
    } else {
      RunStorageJob([this] { RunOne(); });
    }
    mu_.Unlock();
  }

  const int threads_;
  Mutex mu_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mu_);
  int running_ ABSL_GUARDED_BY(mu_) = 0;  // Calls of RunOne that are posted or in progress.
};

class StoragePoolEnv final : public rocksdb::EnvWrapper {
 public:
  explicit StoragePoolEnv(std::unique_ptr<rocksdb::Env> env) : EnvWrapper(std::move(env)) {
    // Otherwise files would be reached through Env's older calls, whose errors say less.
    file_system_ = target()->GetFileSystem();
    system_clock_ = target()->GetSystemClock();
  }

  void Schedule(void (*run)(void*), void* argument, Priority priority, void* tag,
                void (*cancel)(void*)) override {
    JobQueue::Of(priority).Add({run, cancel, argument, tag});
  }
  int UnSchedule(void* tag, Priority priority) override {
    return IsUsed(priority) ? JobQueue::Of(priority).Cancel(tag) : 0;
  }
  int GetBackgroundThreads(Priority priority) override {
    return IsUsed(priority) ? JobQueue::Of(priority).threads() : 0;
  }
  void IncBackgroundThreadsIfNeeded(int /*number*/, Priority /*priority*/) override {}

 private:
  // RocksDB schedules nothing at a priority that has no threads.
  static bool IsUsed(Priority priority) { return priority == HIGH || priority == LOW; }
};

rocksdb::DBOptions UsualOptions() {
  return TuneDatabase({.memory = std::make_shared<MemoryPool>(0)});
}

}  // namespace

void ConstructRocksDbStatics() {
  StoragePoolEnv env{std::unique_ptr<rocksdb::Env>(rocksdb::NewMemEnv(rocksdb::Env::Default()))};
  rocksdb::Options options(UsualOptions(), {});
  options.env = &env;
  rocksdb::BlockBasedTableOptions table;
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.cache_usage_options.options_overrides[rocksdb::CacheEntryRole::kBlockBasedTableReader] = {};
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));

  // Opening a database that does not exist fails, but only after it has made the shared timer.
  OpenedDb never = nullptr;
  rocksdb::DB::Open(options, "/missing", &never).PermitUncheckedError();

  rocksdb::SstFileWriter writer(rocksdb::EnvOptions(), options);
  if (writer.Open("/table").ok() && writer.Put("key", "value").ok() && writer.Finish().ok()) {
    rocksdb::SstFileReader(options).Open("/table").PermitUncheckedError();
  }
}

absl::Status StartRocksDbThreads() {
  QS_RETURN_IF_ERROR(StartStoragePool());
  // The opening thread is one of those that open files, and the timer takes another.
  return CheckSpareThreads(UsualOptions().max_file_opening_threads);
}

std::unique_ptr<rocksdb::Env> WithStoragePool(std::unique_ptr<rocksdb::Env> env) {
  return std::make_unique<StoragePoolEnv>(std::move(env));
}

}  // namespace qs::internal
