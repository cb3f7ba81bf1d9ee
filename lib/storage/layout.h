// The two ways in which records are laid out over column families. This is all that storage knows
// of the difference between a proxy and the other roles.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lib/storage/column.h"
#include "lib/storage/log_entry.h"

namespace qs::internal {

class Database;
class Transaction;
struct View;

// Whether a proxy whose values take `used_bytes` has room for another of `bytes`.
using AdmitValue = std::function<bool(std::string_view key, uint64_t bytes, uint64_t used_bytes)>;

// Writes the records of a snapshot, which come in key order, straight into tables.
class SnapshotSink {
 public:
  virtual ~SnapshotSink() = default;
  virtual absl::Status Add(std::string_view key, const Record& record) = 0;
  virtual absl::Status Finish() = 0;
};

class Layout {
 public:
  // Of roots and replicas: kData has each key with its value, and kHistory the MVCC versions.
  static const Layout& Full();
  // Of proxies: kData has each key with only the id of its value, and kValues has the values that
  // are cached. There is no history, and the log has no values.
  static const Layout& Separated();
  static const Layout& Of(Role role) { return role == Role::kProxy ? Separated() : Full(); }

  virtual ~Layout() = default;

  // Whether this is the separated layout.
  virtual bool separated() const = 0;
  // kHistory or kValues. A node can lose this column and stay right.
  Column side_column() const { return separated() ? Column::kValues : Column::kHistory; }
  std::array<Column, 4> columns() const {
    return {Column::kData, side_column(), Column::kLog, Column::kMeta};
  }

  // These two are Database::Find and Database::Resolve.
  virtual absl::StatusOr<Lookup> Find(const Database& database, std::string_view key,
                                      const View* view) const = 0;
  virtual absl::StatusOr<Lookup> Resolve(const Database& database, std::string_view key,
                                         const ValueId& id, const View* view) const = 0;

  // The steps by which a transaction appends an entry. The first keeps what the entry replaces.
  virtual absl::Status Retire(Transaction& transaction, const LogEntry& entry) const = 0;
  // What goes into the log for the sealed entry `encoded`. The result may point into `buffer`.
  virtual std::string_view LogRecord(const LogEntry& entry, std::string_view encoded,
                                     std::string& buffer) const = 0;
  virtual void Apply(Transaction& transaction, const Mutation& mutation) const = 0;

  // Fills `database`, which is to replace `old`. Both must outlive the sink.
  virtual std::unique_ptr<SnapshotSink> NewSnapshotSink(Database& database, const Database& old,
                                                        AdmitValue admit) const = 0;
};

}  // namespace qs::internal
