#include "lib/memory/atomic_words.h"

#include <sys/mman.h>

#include "lib/util/status.h"

namespace qs::internal {

absl::StatusOr<AtomicWords> AtomicWords::Allocate(size_t count) {
  if (count == 0) return AtomicWords();
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t bytes = count * sizeof(Word);
  const bool huge = bytes >= kHugePage;
  // The kernel uses a huge page only for a whole aligned range, so map more and cut to one.
  const size_t kept = huge ? (bytes + kHugePage - 1) / kHugePage * kHugePage : bytes;
  void* mapped = mmap(nullptr, kept + (huge ? kHugePage : 0), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    return absl::ResourceExhaustedError(fmt::format("cannot map {} bytes of memory", bytes));
  }
  char* start = static_cast<char*>(mapped);
  if (huge) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    if (skipped > 0) munmap(start, skipped);
    start += skipped;
    munmap(start + kept, kHugePage - skipped);
    madvise(start, kept, MADV_HUGEPAGE);
  }
  return AtomicWords(reinterpret_cast<Word*>(start), kept / sizeof(Word));
}

AtomicWords::~AtomicWords() {
  if (words_ != nullptr) munmap(words_, count_ * sizeof(Word));
}

void AtomicWords::Zero() {
  if (words_ == nullptr || madvise(words_, count_ * sizeof(Word), MADV_DONTNEED) == 0) return;
  // A host that has locked its memory cannot give pages back.
  for (size_t i = 0; i < count_; ++i) words_[i].store(0, std::memory_order_relaxed);
}

}  // namespace qs::internal
