#include "lib/util/heap.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <vector>

#include "lib/util/tasks.h"

namespace qs::internal {
#ifdef __GLIBC__
namespace {

// The process's size is checked after this much turnover, and trimmed after this much growth.
constexpr size_t kStepBytes = size_t{4} << 20;

constinit std::atomic<size_t> turnover = 0;
constinit std::atomic<bool> trimming = false;

size_t PageBytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// 0 if it cannot be read.
size_t ResidentBytes() {
  size_t mapped = 0;
  size_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * PageBytes();
}

absl::Duration ThreadTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

// The caller must have set `trimming`.
void TrimIfGrown() {
  static size_t low_water = 0;  // The smallest size since the last trim.
  static Deadline next_trim_at = Deadline::Now();
  const size_t resident = ResidentBytes();
  low_water = std::min(low_water, resident);
  if (resident < low_water + kStepBytes || !next_trim_at.passed()) return;
  // A trim locks each heap in turn, the host's too, so it gets a twentieth of a core at most.
  const absl::Duration before = ThreadTime();
  malloc_trim(0);
  next_trim_at = Deadline::After(19 * (ThreadTime() - before));
  low_water = ResidentBytes();
}

}  // namespace

void NoteTurnover(size_t bytes) {
  // Counts in a thread-local first, so that readers do not contend on the shared counter.
  static constinit thread_local size_t uncounted = 0;
  if ((uncounted += bytes) < kStepBytes / 64) return;
  if ((turnover += std::exchange(uncounted, 0)) < kStepBytes || trimming.exchange(true)) return;
  turnover = 0;
  Runtime::System().RunSoon(Pool::kBackground, [] {
    TrimIfGrown();
    trimming = false;
  });
}

// malloc_trim leaves the free end of a thread's heap alone, and that is where large buffers were.
// So this allocates the same memory again, untouched, and drops its pages while it owns them.
void ReturnFreedPages(size_t bytes) {
  constexpr size_t kPieceBytes = size_t{1} << 20;
  constexpr size_t kHeapBytes = size_t{64} << 20;  // glibc unmaps what is freed beyond this.
  if (bytes < 4 * kPieceBytes) return NoteTurnover(bytes);
  const size_t page = PageBytes();
  std::vector<void*> pieces(std::min(2 * bytes, kHeapBytes) / kPieceBytes);
  for (void*& piece : pieces) {
    piece = std::malloc(kPieceBytes);
    if (piece == nullptr) break;
    const size_t skipped = -reinterpret_cast<uintptr_t>(piece) % page;
    madvise(static_cast<char*>(piece) + skipped, kPieceBytes - page, MADV_DONTNEED);
  }
  for (void* piece : pieces) std::free(piece);
  // Trims on this thread, since the next large read could double the process before a task ran.
  if (trimming.exchange(true)) return;
  TrimIfGrown();
  trimming = false;
}
#else
void NoteTurnover(size_t /*bytes*/) {}
void ReturnFreedPages(size_t /*bytes*/) {}
#endif

}  // namespace qs::internal
