// State that many threads use without sharing a cache line.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "lib/util/mutex.h"

namespace qs::internal {

// Each live thread owns one of the slots below kSharedSlot; any further threads share that one.
inline constexpr int kSharedSlot = 255;
// The model keeps an access in position-independent code from being a call.
[[gnu::tls_model("initial-exec")]] inline constinit thread_local int thread_slot = -1;
int ClaimThreadSlot();

inline int ThreadSlot() { return thread_slot >= 0 ? thread_slot : ClaimThreadSlot(); }
// False until the thread has called ThreadSlot.
inline bool OwnsThreadSlot() { return static_cast<unsigned>(thread_slot) < kSharedSlot; }

// Up to sixteen counters, named by an enum. Adding takes no locked instruction, which would keep
// the cache misses of consecutive reads from overlapping.
template <typename Name>
class PerThreadCounters {
 public:
  void Increment(Name name, uint64_t by = 1) {
    if (ThreadSlot() != kSharedSlot) [[likely]] {
      IncrementOwn(name, by);
    } else {
      rows_[kSharedSlot].counts[static_cast<size_t>(name)].fetch_add(by, std::memory_order_relaxed);
    }
  }

  // Only if OwnsThreadSlot().
  void IncrementOwn(Name name, uint64_t by = 1) {
    std::atomic<uint64_t>& count = rows_[thread_slot].counts[static_cast<size_t>(name)];
    count.store(count.load(std::memory_order_relaxed) + by, std::memory_order_relaxed);
  }

  uint64_t Sum(Name name) const {
    uint64_t sum = 0;
    for (const Row& row : rows_) {
      sum += row.counts[static_cast<size_t>(name)].load(std::memory_order_relaxed);
    }
    return sum;
  }

 private:
  // Two cache lines, since processors prefetch them in pairs.
  struct alignas(128) Row {
    std::array<std::atomic<uint64_t>, 16> counts{};
  };
  std::array<Row, kSharedSlot + 1> rows_;
};

// A replaceable shared_ptr whose readers do not contend on one reference count.
template <typename T>
class StripedPointer {
 public:
  std::shared_ptr<T> Load() const {
    Stripe& stripe = stripes_[ThreadSlot() % stripes_.size()];
    MutexLock lock(stripe.mu);
    return stripe.pointer;
  }

  // One step for all threads: none loads the old pointer after another has loaded the new.
  void Store(const std::shared_ptr<T>& pointer) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    struct alignas(128) Owner {
      std::shared_ptr<T> pointer;
    };
    std::array<std::shared_ptr<T>, kStripes> others;
    for (std::shared_ptr<T>& other : others) {
      other = std::shared_ptr<T>(std::make_shared<Owner>(Owner{pointer}), pointer.get());
    }
    for (Stripe& stripe : stripes_) stripe.mu.Lock();
    for (size_t i = 0; i < kStripes; ++i) stripes_[i].pointer.swap(others[i]);
    for (Stripe& stripe : stripes_) stripe.mu.Unlock();
  }

 private:
  static constexpr size_t kStripes = 32;
  struct alignas(128) Stripe {
    Mutex mu;
    std::shared_ptr<T> pointer ABSL_GUARDED_BY(mu);
  };
  mutable std::array<Stripe, kStripes> stripes_;
};

}  // namespace qs::internal
