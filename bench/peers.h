// The embedded stores that qs is measured beside, each set up for its fastest point lookups.
// Neither copies a value out, which qs does.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "bench/data.h"

struct MDB_env;
struct MDB_txn;
namespace rocksdb {
class DB;
}  // namespace rocksdb

namespace qs::bench {

// A 10-bit Bloom filter, a memtable filter, hash-indexed blocks and LZ4.
class RocksDb {
 public:
  // Returns once no compaction is due.
  RocksDb(const std::string& dir, size_t cache_bytes);
  ~RocksDb();

  void Load(const Synthetic& data);
  void CopyTo(const std::string& dir);
  void Compact();

  bool Contains(std::string_view key) const;

 private:
  void Settle();

  std::unique_ptr<rocksdb::DB> db_;
};

class Lmdb {
 public:
  // One read transaction, held open for all of a thread's lookups.
  class Transaction {
   public:
    bool operator()(std::string_view key) const;

   private:
    friend class Lmdb;
    std::shared_ptr<MDB_txn> transaction_;
    unsigned table_ = 0;
  };

  explicit Lmdb(const std::string& dir);

  // Appends in key order, which fills every page.
  void Load(const Synthetic& data);

  // So that no lookup pays for a page fault.
  void MapEveryPage() const;

  Transaction BeginRead() const;

 private:
  std::shared_ptr<MDB_env> env_;
};

}  // namespace qs::bench
