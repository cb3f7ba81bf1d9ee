// Committing a stream of edits: as one write if they fit, and otherwise in parts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "qs/batch.h"

namespace qs::program {

// The size of a part: large enough to hide the cost of an fsync, and small enough that followers
// and memory keep up.
inline constexpr size_t kPartBytes = size_t{4} << 20;

struct Edit {
  std::string key;
  std::optional<std::string> value;  // None deletes the key.
  absl::Time expires = absl::InfiniteFuture();
  uint64_t line = 0;  // In the file, if it has one.
  // The key's index, or 0 if it is absent. A write that cannot require the whole prefix to be
  // unchanged requires this instead.
  std::optional<Index> seen_index = {};

  size_t size_bytes() const { return key.size() + (value ? value->size() : 0); }
};

enum class Parts : uint8_t { kNever, kIfNeeded, kAlways };

// kAlways if edits of this size cannot be one write, which saves holding them until that shows.
inline Parts PartsFor(uint64_t bytes) {
  return bytes > kMaxBatchBytes ? Parts::kAlways : Parts::kIfNeeded;
}

class EditWriter {
 public:
  // Each write starts as a copy of `blank`, which gives it an author and a message. `unchanged` is
  // a condition for the edits as one write.
  EditWriter(Writer& writer, Batch blank, Parts parts,
             std::optional<Batch::PrefixCondition> unchanged = std::nullopt);

  absl::Status Add(Edit edit);
  absl::Status Finish();

  // "3 records at index 7".
  std::string Committed(std::string_view noun) const;
  // Adds to an error how much was written before it.
  absl::Status Explain(const absl::Status& error, std::string_view noun) const;

 private:
  absl::Status CommitWhole();
  // How many of the pending edits the next part takes.
  size_t NextPartSize() const;
  absl::Status CommitPart();
  // Commits the first `count` pending edits.
  absl::Status Commit(size_t count, bool prefix_condition);

  Writer& writer_;
  Batch blank_;
  Parts parts_;
  std::optional<Batch::PrefixCondition> unchanged_;
  std::deque<Edit> pending_;
  size_t pending_bytes_ = 0;
  uint64_t committed_ = 0;
  uint64_t committed_line_ = 0;
  Index first_index_ = 0;
  Index last_index_ = 0;
  size_t in_doubt_ = 0;  // The edits of a write that failed in a way that may have committed it.
};

// Adds to an error that nothing was written.
absl::Status NothingWritten(const absl::Status& error);

}  // namespace qs::program
