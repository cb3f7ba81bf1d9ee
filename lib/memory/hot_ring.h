// The memory of one shard's items: a log that grows at its head and is given back from its tail.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace qs::internal::hot {

// Only the pages between tail and head take memory. Not thread-safe.
class Ring {
 public:
  // How large a ring must be in order to hold `capacity` bytes and, while an item of up to
  // `item_bytes` is being moved, its copy.
  static size_t BytesFor(size_t capacity, size_t item_bytes);
  // What a ring and the parts of the mapping beside it are aligned to.
  static size_t AlignmentFor(size_t capacity);

  Ring(char* memory, size_t bytes, size_t capacity);

  char* at(size_t offset) const { return memory_ + offset; }
  size_t tail() const { return tail_; }
  // From tail to head.
  size_t used_bytes() const { return used_; }
  // With the unused parts of the pages at both ends.
  size_t touched_bytes() const;
  // The most that those parts can be.
  size_t slack_bytes() const { return 2 * step_; }

  // Returns the offset of the new bytes.
  size_t Append(size_t bytes);
  // Calls `before_reuse` before it gives pages back.
  void DropFromTail(size_t bytes, absl::FunctionRef<void()> before_reuse);
  void Clear();

 private:
  char* const memory_;
  const size_t bytes_;
  const size_t small_step_;
  const bool may_use_huge_pages_;
  size_t step_;  // Pages are given back this many bytes at a time.

  size_t head_ = 0;
  size_t tail_ = 0;
  size_t used_ = 0;
  size_t kept_from_ = 0;  // The pages before this have been given back.
  // An item does not wrap. While the head is a lap ahead, the tail's lap ends here; otherwise 0.
  size_t lap_end_ = 0;
};

}  // namespace qs::internal::hot
