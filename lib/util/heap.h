// Giving freed memory back to the system, without changing a setting of the host's allocator.
//
// glibc has up to eight heaps a core, and what is freed in one is of no use to the threads of
// another. Left alone, each keeps the most that it ever held. With another C library these
// functions do nothing.
#pragma once

#include <cstddef>

namespace qs::internal {

// Counts an allocation that should only replace other memory, as a new cache block does. If the
// process keeps growing over such allocations, a background task returns all free pages.
void NoteTurnover(size_t bytes);

// Call it after freeing buffers of about `bytes` in all. If that is much, returns their pages now.
void ReturnFreedPages(size_t bytes);

}  // namespace qs::internal
