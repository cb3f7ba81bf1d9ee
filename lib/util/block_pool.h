// Memory for the blocks of a cache that many threads fill.
#pragma once

#include <array>
#include <cstddef>

#include "lib/util/mutex.h"

namespace qs::internal {

// Free lists by size class, shared by all threads. glibc would keep a freed block for the threads
// of the arena that it came from, in a hole too small to give back to the system, so each arena
// could grow to the size of the whole cache. Thread-safe.
class BlockPool {
 public:
  // Keeps up to `idle_bytes` of freed blocks.
  explicit BlockPool(size_t idle_bytes) : stripe_bytes_(idle_bytes / kStripes) {}
  ~BlockPool();

  void* Allocate(size_t bytes);
  void Free(void* block);
  // The memory that a block of `bytes` takes.
  static size_t Footprint(size_t bytes);

 private:
  static constexpr size_t kStripes = 8;
  static constexpr size_t kStepBytes = 256;  // The distance between size classes.
  static constexpr size_t kSizes = 512;      // Larger blocks span enough pages to be given back.

  struct Header {
    size_t steps;
    Header* next;
  };
  struct alignas(64) Stripe {
    Header* Pop(size_t steps) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);

    Mutex mu;
    size_t idle_bytes ABSL_GUARDED_BY(mu) = 0;
    size_t next_to_shed ABSL_GUARDED_BY(mu) = 0;
    std::array<Header*, kSizes> idle ABSL_GUARDED_BY(mu) = {};
  };

  Stripe& AnyStripe();

  const size_t stripe_bytes_;
  std::array<Stripe, kStripes> stripes_;
};

}  // namespace qs::internal
