// Giving freed memory back to the system, without changing a setting of the host's allocator.
//
// glibc has up to eight heaps a core, and what is freed in one is of no use to the threads of
// another. Left alone, each keeps the most that it ever held. With another C library these
// functions do nothing.
#pragma once

#include <cstddef>

namespace qs::internal {

// Counts memory that takes the place of other memory, as a cached block or a write does. If the
// process grows meanwhile, the free pages of all heaps are returned in the background.
void NoteTurnover(size_t bytes);

// The calling thread has just freed buffers of about `bytes` in all. Returns their pages if they
// are many.
void ReturnFreedPages(size_t bytes);

}  // namespace qs::internal
