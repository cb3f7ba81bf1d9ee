// Address space for tables that are probed at random.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "lib/memory/racy.h"

namespace qs::internal {

constexpr size_t RoundDown(size_t bytes, size_t step) { return bytes & ~(step - 1); }
constexpr size_t RoundUp(size_t bytes, size_t step) { return RoundDown(bytes + step - 1, step); }

// Maps private zeros over a range, or anywhere if `at` is null. Null on failure.
inline char* MapZeros(char* at, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  void* const mapped = mmap(at, bytes, protection, flags, -1, 0);
  return mapped == MAP_FAILED ? nullptr : static_cast<char*>(mapped);  // NOLINT(*-no-int-to-ptr)
}

// The same at a multiple of kHugePageBytes, as the kernel uses a huge page only for a whole aligned
// range. `bytes` must be such a multiple too.
inline char* MapAlignedZeros(size_t bytes, int protection) {
  char* const mapped = MapZeros(nullptr, bytes + kHugePageBytes, protection);
  if (mapped == nullptr) return nullptr;
  const size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(mapped + skipped + bytes, kHugePageBytes - skipped);
  return mapped + skipped;
}

// Maps the start of a file over a range, in one step for any thread that is reading there.
inline bool MapFileOver(char* at, size_t bytes, int protection, int file) {
  if (mmap(at, bytes, protection, MAP_SHARED | MAP_FIXED | MAP_NORESERVE, file, 0) != at) {
    return false;
  }
  madvise(at, bytes, MADV_DONTDUMP);  // A core dump would fill in all its holes.
  return true;
}

}  // namespace qs::internal
