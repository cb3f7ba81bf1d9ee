// How RocksDB is set up for each role and column. Only for files that include RocksDB anyway.
#pragma once

#include <rocksdb/options.h>
#include <rocksdb/rate_limiter.h>

#include <atomic>

#include "lib/storage/engine.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// Limits compactions only. RocksDB's own limiter slows flushes too, and through them replication.
class CompactionThrottle final : public rocksdb::RateLimiter {
 public:
  explicit CompactionThrottle(int64_t bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  // Ends every wait, now and from now on.
  void Lift();

  using RateLimiter::Request;
  void Request(int64_t bytes, rocksdb::Env::IOPriority priority,
               rocksdb::Statistics* statistics) override;
  void SetBytesPerSecond(int64_t bytes_per_second) override {
    bytes_per_second_ = bytes_per_second;
  }
  int64_t GetBytesPerSecond() const override { return bytes_per_second_; }
  int64_t GetSingleBurstBytes() const override { return int64_t{1} << 20; }
  int64_t GetTotalBytesThrough(rocksdb::Env::IOPriority /*priority*/) const override { return 0; }
  int64_t GetTotalRequests(rocksdb::Env::IOPriority /*priority*/) const override { return 0; }

 private:
  std::atomic<int64_t> bytes_per_second_;
  Mutex mu_;
  CondVar lifting_;
  bool lifted_ ABSL_GUARDED_BY(mu_) = false;
  Deadline free_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

rocksdb::DBOptions TuneDatabase(const EngineOptions& options);
rocksdb::ColumnFamilyOptions TuneColumn(Column column, const EngineOptions& options);

}  // namespace qs::internal
