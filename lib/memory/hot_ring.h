// The memory of one shard's items: a log that grows at its head and is freed from its tail.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"

namespace qs::internal::hot {

// Not thread-safe.
class Ring {
 public:
  // How large a ring must be in order to hold `capacity` bytes and, while an item of up to
  // `item_bytes` is being moved, its copy.
  static size_t BytesFor(size_t capacity, size_t item_bytes);
  // What a ring and the parts of the mapping beside it are aligned to.
  static size_t AlignmentFor(size_t capacity);
  // The unit in which memory is freed, until the ring is large enough for huge pages.
  static size_t SmallStep(size_t capacity);

  // It gives the pages behind its tail back to the system, so only those up to its head take
  // memory.
  static std::unique_ptr<Ring> Releasing(char* memory, size_t bytes, size_t capacity);
  // For shared memory, which cannot be given back. It fills the pages behind its tail again before
  // it touches new ones, so it takes about as much as it has ever held at once.
  static std::unique_ptr<Ring> Recycling(char* memory, size_t bytes, size_t capacity);

  virtual ~Ring() = default;

  char* at(size_t offset) const { return memory_ + offset; }
  size_t tail() const { return tail_; }
  // From tail to head.
  size_t used_bytes() const { return used_; }
  // All the memory that it takes.
  virtual size_t touched_bytes() const = 0;
  // For the unused parts of the pages at both ends.
  size_t slack_bytes() const { return 2 * step_; }

  // Returns the offset of the new bytes. Only a recycling ring can lack a place for them.
  virtual std::optional<size_t> Append(size_t bytes) = 0;
  // Calls `before_reuse` before it frees pages.
  virtual void DropFromTail(size_t bytes, absl::FunctionRef<void()> before_reuse) = 0;
  virtual void Clear() = 0;

 protected:
  Ring(char* memory, size_t bytes, size_t capacity)
      : memory_(memory),
        bytes_(bytes),
        may_use_huge_pages_(AlignmentFor(capacity) > SmallStep(capacity)),
        step_(SmallStep(capacity)) {}

  // Huge pages spare each lookup a TLB miss, but would waste megabytes on a small database.
  bool WantsHugePages() const;

  char* const memory_;
  const size_t bytes_;
  const bool may_use_huge_pages_;
  size_t step_;  // Pages are freed this many bytes at a time.
  size_t tail_ = 0;
  size_t used_ = 0;
};

}  // namespace qs::internal::hot
