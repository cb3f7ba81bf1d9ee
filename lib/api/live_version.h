// The objects of a Live, and the counts of their readers.
//
// Threads that shared one reference count would fight over its cache line. So a version has many
// counts, and each thread uses its own. A reader raises its count and then checks that the version
// is still the current one. The Live replaces the current version and then looks at the counts.
// All of these steps are sequentially consistent, so at least one side sees what the other did.
//
// A reader may raise a count long after the version was replaced. That is harmless, because
// versions are reused but never freed.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "lib/util/mutex.h"
#include "lib/util/runtime.h"
#include "qs/types.h"

namespace qs::internal {

// Thread-safe.
class LiveVersion {
 public:
  static constexpr uint32_t kStripes = 64;

  static LiveVersion& New(std::shared_ptr<const void> object, Index index);

  // Only for a reader that holds a count, and has seen this version current since it took that.
  const void* object() const { return object_.get(); }
  Index index() const { return index_; }

  void Acquire(uint32_t stripe) { stripes_[stripe].readers.fetch_add(1); }
  void Release(uint32_t stripe) {
    if (stripes_[stripe].readers.fetch_sub(1) == 1 && retired_.load()) [[unlikely]] {
      OnReleased();
    }
  }

  // Call it once the version is no longer current, and then call DestroyIfUnused. The last reader
  // to leave calls `unused`, which must not block.
  void Retire(Task unused);
  // Destroys the object unless it has readers, and returns whether it did. The caller must then
  // forget this version.
  bool DestroyIfUnused();
  // Has the last reader destroy the object, or does so now if there is none. The version must not
  // be current, and the caller must forget it.
  void Abandon();

 private:
  // Two cache lines, since processors prefetch them in pairs.
  struct alignas(128) Stripe {
    std::atomic<uint64_t> readers = 0;
  };

  LiveVersion() = default;

  void OnReleased();
  bool Unused() const;
  // Makes the version available to New. The caller destroys the object, outside the lock.
  std::shared_ptr<const void> Recycle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  std::array<Stripe, kStripes> stripes_;
  std::shared_ptr<const void> object_;
  Index index_ = 0;
  std::atomic<bool> retired_ = false;  // Changes only under `mu_`.
  Mutex mu_;
  Task unused_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
