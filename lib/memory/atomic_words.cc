#include "lib/memory/atomic_words.h"

#include <sys/mman.h>

#include "lib/memory/mapping.h"
#include "lib/util/status.h"

namespace qs::internal {

absl::StatusOr<AtomicWords> AtomicWords::Allocate(size_t count) {
  if (count == 0) return AtomicWords();
  const bool huge = count * sizeof(Word) >= kHugePageBytes;
  const size_t bytes = RoundUp(count * sizeof(Word), huge ? kHugePageBytes : 1);
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  char* const start = huge ? MapAlignedZeros(bytes, kAccess) : MapZeros(nullptr, bytes, kAccess);
  if (start == nullptr) {
    return absl::ResourceExhaustedError(fmt::format("cannot map {} bytes of memory", bytes));
  }
  if (huge) UseHugePages(start, bytes, true);
  return AtomicWords(reinterpret_cast<Word*>(start), bytes / sizeof(Word), /*shared=*/false);
}

AtomicWords::~AtomicWords() {
  if (words_ != nullptr && !shared_) munmap(words_, count_ * sizeof(Word));
}

void AtomicWords::Zero(size_t used) {
  shared_ ? ZeroWords(words_, used * sizeof(Word)) : ZeroPages(words_, count_ * sizeof(Word));
}

void ZeroPages(void* start, size_t bytes) {
  // A host that has locked its memory cannot give pages back.
  if (bytes != 0 && madvise(start, bytes, MADV_DONTNEED) != 0) ZeroWords(start, bytes);
}

void ZeroWords(void* start, size_t bytes) {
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

void FillWithHugePages(void* start, size_t bytes) {
  bytes = RoundUp(bytes, kHugePageBytes);
  auto* const words = static_cast<AtomicWords::Word*>(start);
  // The kernel collapses only a range in which some page exists.
  for (size_t at = 0; at < bytes; at += kHugePageBytes) words[at / sizeof(*words)].fetch_add(0);
  CollapsePages(start, bytes);
}

}  // namespace qs::internal
