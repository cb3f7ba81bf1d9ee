#include "lib/memory/atomic_words.h"

#include <sys/mman.h>

#include "lib/util/status.h"

namespace qs::internal {

absl::StatusOr<AtomicWords> AtomicWords::Allocate(size_t count) {
  if (count == 0) return AtomicWords();
  const size_t bytes = count * sizeof(Word);
  const bool huge = bytes >= kHugePageBytes;
  // The kernel uses a huge page only for a whole aligned range, so map more and cut to one.
  const size_t kept = huge ? (bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes : bytes;
  void* mapped = mmap(nullptr, kept + (huge ? kHugePageBytes : 0), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    return absl::ResourceExhaustedError(fmt::format("cannot map {} bytes of memory", bytes));
  }
  char* start = static_cast<char*>(mapped);
  if (huge) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
    if (skipped > 0) munmap(start, skipped);
    start += skipped;
    munmap(start + kept, kHugePageBytes - skipped);
    UseHugePages(start, kept, true);
  }
  return AtomicWords(reinterpret_cast<Word*>(start), kept / sizeof(Word));
}

AtomicWords::~AtomicWords() {
  if (words_ != nullptr) munmap(words_, count_ * sizeof(Word));
}

void AtomicWords::Zero() { ZeroPages(words_, count_ * sizeof(Word)); }

void ZeroPages(void* start, size_t bytes) {
  if (bytes == 0 || madvise(start, bytes, MADV_DONTNEED) == 0) return;
  // A host that has locked its memory cannot give pages back.
  auto* const words = static_cast<AtomicWords::Word*>(start);
  for (size_t i = 0; i < bytes / sizeof(*words); ++i) words[i].store(0, std::memory_order_relaxed);
}

void UseHugePages(void* start, size_t bytes, bool huge) {
  madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void CollapsePages(void* start, size_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which headers from before Linux 6.1 lack.
  madvise(start, bytes, kCollapse);
}

}  // namespace qs::internal
