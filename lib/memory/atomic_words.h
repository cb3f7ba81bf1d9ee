// Zeroed memory for the tables that readers probe without a lock.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "lib/memory/racy.h"

namespace qs::internal {

// Pages are taken from the system only when first written, and are huge ones where the size
// allows: a table probed at random otherwise pays a TLB miss on top of each cache miss.
class AtomicWords {
 public:
  using Word = std::atomic<uint64_t>;

  static absl::StatusOr<AtomicWords> Allocate(size_t count);

  // A part of a SharedMemory, which must outlive it.
  static AtomicWords Borrow(void* start, size_t count) {
    return {static_cast<Word*>(start), count, /*shared=*/true};
  }

  AtomicWords() = default;
  AtomicWords(AtomicWords&& other) noexcept
      : words_(std::exchange(other.words_, nullptr)),
        count_(std::exchange(other.count_, 0)),
        shared_(other.shared_) {}
  AtomicWords& operator=(AtomicWords&&) = delete;
  ~AtomicWords();

  // Page-aligned.
  Word* data() const { return words_; }
  size_t size() const { return count_; }
  bool shared() const { return shared_; }

  // Zeroes the words, of which only the first `used` may have been written. Private pages are given
  // back.
  void Zero(size_t used);

 private:
  AtomicWords(Word* words, size_t count, bool shared)
      : words_(words), count_(count), shared_(shared) {}

  Word* words_ = nullptr;
  size_t count_ = 0;
  bool shared_ = false;
};

// These act on whole pages of a private mapping. The first is Zero for a part.
void ZeroPages(void* start, size_t bytes);
// Chooses the size of the pages that are touched from now on.
void UseHugePages(void* start, size_t bytes, bool huge);
// Merges small pages that are in use into huge ones, if the kernel can.
void CollapsePages(void* start, size_t bytes);

// These two are for shared memory, which is never given back and gets no huge pages unasked.
void ZeroWords(void* start, size_t bytes);
// Backs a range that starts at a huge page with huge pages now, if the kernel can.
void FillWithHugePages(void* start, size_t bytes);

}  // namespace qs::internal
