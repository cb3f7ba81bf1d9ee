#include "lib/util/block_pool.h"

#include <cstdint>
#include <new>

#include "lib/util/heap.h"

namespace qs::internal {

BlockPool::~BlockPool() {
  for (Stripe& stripe : stripes_) {
    MutexLock lock(stripe.mu);
    for (size_t steps = 0; steps < kSizes; ++steps) {
      while (Header* header = stripe.Pop(steps)) operator delete(header);
    }
  }
}

size_t BlockPool::Footprint(size_t bytes) {
  return (sizeof(Header) + bytes + kStepBytes - 1) / kStepBytes * kStepBytes;
}

BlockPool::Header* BlockPool::Stripe::Pop(size_t steps) {
  Header* const header = idle[steps];
  if (header == nullptr) return nullptr;
  idle[steps] = header->next;
  idle_bytes -= steps * kStepBytes;
  return header;
}

// A random stripe spreads both lock contention and the idle blocks of each size.
BlockPool::Stripe& BlockPool::AnyStripe() {
  static constinit thread_local uint64_t state = 0;
  state = state * 6364136223846793005 + 1442695040888963407;
  return stripes_[(state >> 32) % kStripes];
}

void* BlockPool::Allocate(size_t bytes) {
  const size_t steps = Footprint(bytes) / kStepBytes;
  for (size_t tries = 0; tries < 2 && steps < kSizes; ++tries) {
    Stripe& stripe = AnyStripe();
    MutexLock lock(stripe.mu);
    if (Header* header = stripe.Pop(steps)) return header + 1;
  }
  NoteTurnover(bytes);
  return new (operator new(steps* kStepBytes)) Header{steps, nullptr} + 1;
}

void BlockPool::Free(void* block) {
  Header* const header = static_cast<Header*>(block) - 1;
  if (header->steps >= kSizes) return operator delete(header);
  Stripe& stripe = AnyStripe();
  MutexLock lock(stripe.mu);
  header->next = stripe.idle[header->steps];
  stripe.idle[header->steps] = header;
  stripe.idle_bytes += header->steps * kStepBytes;
  // Frees from each size class in turn, so that a size that is no longer used does not stay for
  // ever.
  while (stripe.idle_bytes > stripe_bytes_) {
    operator delete(stripe.Pop(stripe.next_to_shed++ % kSizes));
  }
}

}  // namespace qs::internal
