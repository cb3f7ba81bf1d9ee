// A write-ahead log's checksums do not cover where a record lies. So a file system that shows one
// log's bytes in another can make RocksDB replay records out of order, which trips an assertion.
#pragma once

#include <rocksdb/wal_filter.h>

#include <cstdint>
#include <string>

namespace qs::internal {

// Lets a record be replayed only if it follows all those before it. Not thread-safe.
class ReplayOrder final : public rocksdb::WalFilter {
 public:
  // If `strict`, any other record counts as a damaged one. Otherwise it is skipped, since an
  // opening that is not strict would replay a record that it is told is damaged.
  explicit ReplayOrder(bool strict) : strict_(strict) {}

  const char* Name() const override { return "qs"; }
  WalProcessingOption LogRecordFound(unsigned long long log_number, const std::string& log_name,
                                     const rocksdb::WriteBatch& batch,
                                     rocksdb::WriteBatch* new_batch, bool* changed) override;

 private:
  const bool strict_;
  uint64_t next_sequence_ = 0;
};

}  // namespace qs::internal
