// A batch in the form that the root commits: compressed, checksummed, sorted and packed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lib/db/batch.h"
#include "lib/storage/log_entry.h"
#include "qs/security.h"
#include "qs/store.h"

namespace qs::internal {

class Engine;

// Takes about 24 bytes an operation besides the keys and stored values. Not thread-safe.
class PreparedBatch {
 public:
  struct Condition {
    std::string_view key;
    Index index = 0;
  };
  struct Encodes {
    uint64_t count = 0;
    uint64_t input_bytes = 0;
    uint64_t output_bytes = 0;
  };

  explicit PreparedBatch(CompressionOptions compression) : compression_(compression) {}
  PreparedBatch(PreparedBatch&&) = default;
  PreparedBatch& operator=(PreparedBatch&&) = default;

  // The calls that add to it copy their arguments, and give InvalidArgument once the batch is
  // beyond a limit.
  absl::Status Add(const BatchChange& change);
  absl::Status Add(std::string_view key, std::optional<std::string_view> value) {
    return Add({key, value});
  }
  absl::Status AddAll(const Batch& batch);
  // Puts back an earlier version as it was stored, with the time at which it was to expire.
  absl::Status Restore(std::string_view key, const StoredEntry& entry, int64_t expires_micros);
  absl::Status Require(std::string_view key, Index index);
  absl::Status RequireUnchanged(std::string_view prefix, Index since);
  absl::Status SetAuthor(std::string_view author);
  absl::Status SetMessage(std::string_view message);
  // Once the batch is complete: checks it as Grant::Check does, and makes the grant its author.
  absl::Status Authorize(const Grant& grant);
  // Limits its changes to keys that expire at or before this time. If there are none, it is
  // refused.
  void OnlyIfExpiredBy(int64_t unix_micros) { expired_by_ = unix_micros; }

  // Orders its lists by key, and keeps only the last change to each key. Call it before reading.
  void Sort();
  // A sorted batch that does the same to the data in `engine` without deleting a prefix. It points
  // into this one. InvalidArgument if the deleted keys take it beyond a limit.
  absl::StatusOr<PreparedBatch> WithPrefixesExpanded(const Engine& engine) const;

  size_t mutations() const { return mutations_.size(); }
  // Mutation `i` as it would be written at `index` and at that time. It points into this batch.
  Mutation mutation(size_t i, Index index, int64_t unix_micros) const;
  size_t conditions() const { return conditions_.size(); }
  Condition condition(size_t i) const;
  bool HasCondition(std::string_view key) const;

  bool deletes_prefixes() const { return !prefix_deletes_.empty(); }
  const std::vector<Condition>& prefix_conditions() const { return prefix_conditions_; }
  const std::string& author() const { return author_; }
  const std::string& message() const { return message_; }
  std::optional<int64_t> expired_by() const { return expired_by_; }

  // As Batch counts it.
  size_t size_bytes() const { return size_bytes_; }
  const Encodes& encodes() const { return encodes_; }

 private:
  // A key, followed in its block by a record, by a condition's index, or by nothing for a delete.
  struct Slot {
    const char* data;
    uint32_t key_bytes;
    uint32_t rest_bytes;

    std::string_view key() const { return {data, key_bytes}; }
    std::string_view rest() const { return {data + key_bytes, rest_bytes}; }
  };

  struct PrefixDelete {
    std::string_view prefix;
    size_t mutations_before;
  };

  absl::Status Count(size_t bytes) { return ValidateBatchSize(size_bytes_ += bytes); }
  void AddMutation(std::string_view key, const std::optional<Record>& record);
  std::string_view Keep(std::string_view prefix);
  // Drops the changes that a later prefix delete undoes, and the prefixes that others cover.
  void ApplyPrefixDeletes();

  // A block that can take a header and `bytes` more without moving.
  std::string& BlockFor(size_t bytes);
  // The slot for what was appended to `block` after its first `start` bytes.
  static Slot SlotAt(const std::string& block, size_t start, std::string_view key);

  CompressionOptions compression_;
  std::list<std::string> blocks_;
  std::vector<Slot> mutations_;
  std::vector<Slot> conditions_;
  std::vector<PrefixDelete> prefix_deletes_;
  std::vector<Condition> prefix_conditions_;
  std::string author_;
  std::string message_;
  std::optional<int64_t> expired_by_;
  size_t size_bytes_ = 0;
  Encodes encodes_;
};

}  // namespace qs::internal
