// Zeroed memory for the tables that readers probe without a lock.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"

namespace qs::internal {

// Pages are taken from the system only when first written, and are huge ones where the size
// allows: a table probed at random otherwise pays a TLB miss on top of each cache miss.
class AtomicWords {
 public:
  using Word = std::atomic<uint64_t>;

  static absl::StatusOr<AtomicWords> Allocate(size_t count);

  AtomicWords() = default;
  AtomicWords(AtomicWords&& other) noexcept
      : words_(std::exchange(other.words_, nullptr)), count_(std::exchange(other.count_, 0)) {}
  AtomicWords& operator=(AtomicWords&&) = delete;
  ~AtomicWords();

  // Page-aligned.
  Word* data() const { return words_; }
  size_t size() const { return count_; }

  // Gives the pages back. The words stay readable, as zeros.
  void Zero();

 private:
  AtomicWords(Word* words, size_t count) : words_(words), count_(count) {}

  Word* words_ = nullptr;
  size_t count_ = 0;
};

// Starts to load the cache line at `address`.
inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch.
}

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// These act on whole pages of an AtomicWords. The first is Zero for a part.
void ZeroPages(void* start, size_t bytes);
// Chooses the size of the pages that are touched from now on.
void UseHugePages(void* start, size_t bytes, bool huge);
// Merges small pages that are in use into huge ones, if the kernel can.
void CollapsePages(void* start, size_t bytes);

}  // namespace qs::internal
