// Writing: a batch, and the interface that commits one.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/types.h"

namespace qs {

// Changes that commit together or not at all. Of several changes to one key, the last wins.
// Not thread-safe.
//
// A put of the bytes that a key already has keeps the key's index and is not reported to
// watchers, unless the batch has a condition on that key or the put sets or clears a time to live.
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

  struct Lifetime {
    size_t operation = 0;  // The put's position in operations().
    absl::Duration ttl;
  };
  struct PrefixDelete {
    std::string prefix;
    size_t operations_before = 0;
  };
  struct PrefixCondition {
    std::string prefix;
    Index since = 0;
  };

  // This put also clears the key's time to live.
  Batch& Put(std::string_view key, std::string_view value);
  // The root deletes the key, by an ordinary write, within a second after `ttl` has passed by its
  // clock. Until then the key is readable everywhere. `ttl` must be positive.
  Batch& Put(std::string_view key, std::string_view value, absl::Duration ttl);
  Batch& Delete(std::string_view key);
  // Deletes every key that starts with `prefix`, except those that this batch puts afterwards. The
  // keys count towards kMaxBatchBytes when the root commits it.
  Batch& DeletePrefix(std::string_view prefix);

  // Conditions are judged against the data as it was before the batch.
  Batch& RequireIndex(std::string_view key, Index index);
  Batch& RequireAbsent(std::string_view key) { return RequireIndex(key, 0); }
  // No write after `since` has changed a key that starts with `prefix`. If the root can no longer
  // tell, the condition fails. A batch holds at most kMaxPrefixConditions of these.
  Batch& RequireUnchanged(std::string_view prefix, Index since);

  // Both are recorded with the write, and hold up to kMaxMessageBytes. A server takes the author
  // from the caller's credentials, so a Client does not send it.
  Batch& SetMessage(std::string_view message);
  Batch& SetAuthor(std::string_view author);

  // InvalidArgument, naming the key, if the batch is beyond a limit of <qs/types.h>.
  absl::Status Validate() const;

  const std::vector<Operation>& operations() const { return operations_; }
  const std::vector<Condition>& conditions() const { return conditions_; }
  const std::vector<Lifetime>& lifetimes() const { return lifetimes_; }
  const std::vector<PrefixDelete>& prefix_deletes() const { return prefix_deletes_; }
  const std::vector<PrefixCondition>& prefix_conditions() const { return prefix_conditions_; }
  const std::string& message() const { return message_; }
  const std::string& author() const { return author_; }
  size_t size_bytes() const { return size_bytes_; }

 private:
  std::vector<Operation> operations_;
  std::vector<Condition> conditions_;
  std::vector<Lifetime> lifetimes_;
  std::vector<PrefixDelete> prefix_deletes_;
  std::vector<PrefixCondition> prefix_conditions_;
  std::string message_;
  std::string author_;
  size_t size_bytes_ = 0;
};

struct RevertOptions {
  // As in a Batch.
  std::string message = {};
  std::string author = {};
  // If there are any, fail with PermissionDenied unless every key to be restored starts with one.
  // A server takes them from the caller's credentials, so a Client does not send them.
  std::vector<std::string> allowed_prefixes = {};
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
  // history has expired. A key gets back the time at which it was to expire, even one that has
  // passed.
  virtual absl::StatusOr<Index> Revert(Index first, Index last) = 0;
  virtual absl::StatusOr<Index> RevertWith(Index /*first*/, Index /*last*/,
                                           const RevertOptions& /*options*/) {
    return absl::UnimplementedError("this writer takes no options for a revert");
  }
};

}  // namespace qs
