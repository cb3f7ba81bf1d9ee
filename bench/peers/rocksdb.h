// RocksDB by itself, set up for its fastest point lookups: a 10-bit Bloom filter, a memtable
// filter, hash-indexed blocks and LZ4.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "bench/support/data.h"
#include "qs/batch.h"

namespace rocksdb {
class ColumnFamilyHandle;
class DB;
class Iterator;
}  // namespace rocksdb

namespace qs::bench {

class RocksDb {
 public:
  struct Cursor {
    // As Lmdb::Cursor::Read.
    size_t Read(std::string_view start, bool reverse, size_t most, Record& item) const;

    std::shared_ptr<rocksdb::Iterator> it;
  };

  // A row cache takes its part out of `cache_bytes`. Returns once no compaction is due.
  RocksDb(const std::string& dir, size_t cache_bytes, size_t row_cache_bytes = 0);
  ~RocksDb();

  // Both sort the batch's puts, which speeds the write buffer up, and commit them with one sync.
  void Write(const Batch& batch);
  // Also writes what qs must: the batch to a log and, if it `overwrites`, the values that it
  // replaces to a history. Unlike qs it is told which, so it reads nothing for new keys.
  void WriteWithRecords(const Batch& batch, bool overwrites);

  void CopyTo(const std::string& dir);
  void Compact();
  // Waits until no compaction is due.
  void Settle();

  // Does not copy the value out, which qs does.
  bool Contains(std::string_view key) const;
  // The same, with the copy.
  bool Copy(std::string_view key, std::string& value) const;
  Cursor NewCursor() const;

 private:
  std::unique_ptr<rocksdb::DB> db_;
  std::vector<rocksdb::ColumnFamilyHandle*> families_;  // Data, history and log.
  Index index_ = 0;
};

}  // namespace qs::bench
