// LMDB, set up for its fastest point lookups.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "bench/support/data.h"

struct MDB_cursor;
struct MDB_env;
struct MDB_txn;

namespace qs::bench {

class Lmdb {
 public:
  // One read transaction, held open for all of a thread's lookups.
  class Transaction {
   public:
    // Whether the key exists. It does not copy the value out, which qs does.
    bool operator()(std::string_view key) const;
    // The same, with the copy.
    bool Copy(std::string_view key, std::string& value) const;

   private:
    friend class Lmdb;
    std::shared_ptr<MDB_txn> transaction_;
    unsigned table_ = 0;
  };

  class Cursor {
   public:
    // Copies up to `most` records in turn into `item`: those from `start` on or, in reverse, those
    // before it. Returns how many.
    size_t Read(std::string_view start, bool reverse, size_t most, Record& item) const;

   private:
    friend class Lmdb;
    Transaction read_;
    std::shared_ptr<MDB_cursor> cursor_;
  };

  explicit Lmdb(const std::string& dir);

  // Appends in key order, which fills every page.
  void Load(size_t count, const std::function<Record(size_t)>& record_at);

  // So that no lookup pays for a page fault.
  void MapEveryPage() const;

  Transaction BeginRead() const;
  Cursor NewCursor() const;

 private:
  std::shared_ptr<MDB_env> env_;
};

}  // namespace qs::bench
