// LMDB, set up for its fastest point lookups. It does not copy a value out, which qs does.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "bench/support/data.h"

struct MDB_env;
struct MDB_txn;

namespace qs::bench {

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
