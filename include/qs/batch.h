// Writing: a batch, and the interface that commits one.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "qs/types.h"

namespace qs {

// Changes that commit together or not at all. Of several changes to one key, the last wins.
// Not thread-safe.
//
// A put of the bytes that a key already has keeps the key's index and is not reported to
// watchers, unless the batch has a condition on that key.
class Batch {
 public:
  struct Operation {
    std::string key;
    std::optional<std::string> value;  // None for a delete.
  };
  struct Condition {
    std::string key;
    Index index = 0;  // 0 requires the key to be absent.
  };

  Batch& Put(std::string_view key, std::string_view value);
  Batch& Delete(std::string_view key);

  // Conditions are judged against the data as it was before the batch.
  Batch& RequireIndex(std::string_view key, Index index);
  Batch& RequireAbsent(std::string_view key) { return RequireIndex(key, 0); }

  // InvalidArgument, naming the key, if the batch is beyond a limit of <qs/types.h>.
  absl::Status Validate() const;

  const std::vector<Operation>& operations() const { return operations_; }
  const std::vector<Condition>& conditions() const { return conditions_; }
  size_t size_bytes() const { return size_bytes_; }

 private:
  std::vector<Operation> operations_;
  std::vector<Condition> conditions_;
  size_t size_bytes_ = 0;
};

// A root, in this process (Store) or in another (Client). Thread-safe.
class Writer {
 public:
  virtual ~Writer() = default;

  // Commits `batch` at the next index, and returns that index once the batch is synced to disk.
  // Concurrent calls share a sync.
  //
  // Nothing was written after InvalidArgument (a limit), Aborted (a condition) or
  // FailedPrecondition (the node is not a root). After a disk or network error, such as
  // ResourceExhausted for a full disk, the batch may have committed; a condition makes it safe to
  // try again.
  virtual absl::StatusOr<Index> Write(const Batch& batch) = 0;

  // Undoes the writes `first` to `last`, both included, with one new write. Returns Aborted and
  // writes nothing if a key that they changed has changed since, and OutOfRange if their log or
  // history has expired.
  virtual absl::StatusOr<Index> Revert(Index first, Index last) = 0;
};

}  // namespace qs
