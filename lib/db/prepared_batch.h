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
#include "lib/storage/log_entry.h"
#include "qs/store.h"

namespace qs::internal {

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

  // Both copy their arguments, and give InvalidArgument once the batch is beyond a limit. No value
  // means a delete.
  absl::Status Add(std::string_view key, std::optional<std::string_view> value);
  absl::Status Require(std::string_view key, Index index);
  // Orders both lists by key, and keeps only the last change to each key. Call it before reading.
  void Sort();

  size_t mutations() const { return mutations_.size(); }
  // Mutation `i` as it would be written at `index`. It points into this batch.
  Mutation mutation(size_t i, Index index) const;
  size_t conditions() const { return conditions_.size(); }
  Condition condition(size_t i) const;
  bool HasCondition(std::string_view key) const;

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

  // A block that can take a header and `bytes` more without moving.
  std::string& BlockFor(size_t bytes);
  // The slot for what was appended to `block` after its first `start` bytes.
  static Slot SlotAt(const std::string& block, size_t start, std::string_view key);

  CompressionOptions compression_;
  std::list<std::string> blocks_;
  std::vector<Slot> mutations_;
  std::vector<Slot> conditions_;
  size_t size_bytes_ = 0;
  Encodes encodes_;
};

}  // namespace qs::internal
