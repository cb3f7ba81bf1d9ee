// The sliding window. A proxy keeps the values of recent writes even if nobody reads them, because
// a replica that lags behind the proxy could not serve a miss for them. RetentionTask moves the
// window's start forward as writes age, but never beyond what a replica is known to hold.
#pragma once

#include <cstdint>

#include "lib/proxy/lru_eviction.h"

namespace qs::internal {

// The window as one eviction pass sees it.
struct SlidingWindow {
  Index start = 0;       // The values written after this index are in the window.
  Index replicated = 0;  // A replica has reported this index, so values up to it can be fetched.

  bool Contains(Index index) const { return index > start; }
  // For an unpinned value written at `index`.
  Tier TierOf(Index index, bool was_read) const {
    if (!Contains(index)) return was_read ? Tier::kOrdinary : Tier::kUnread;
    return index <= replicated && !was_read ? Tier::kUnreadInWindow : Tier::kWindow;
  }
};

// What an eviction pass must achieve. Sizes are in bytes on disk, unless they say otherwise.
struct EvictionBudget {
  double soft_limit = 0;
  double hard_limit = 0;
  double full = 0;              // Above this, values in the window may go if they were not read.
  double waiting = 0;           // A refused value that room should be made for.
  double pinned_waiting = 0;    // All the refused pinned values, before compression.
  double unread_in_window = 0;  // Before compression.
  double disk_per_byte = 1;     // What a byte that the plan has counted takes on disk.
};

// Decides how much each tier loses, so that the window gives way only when the cache is full.
// Returns the bytes that stay, before compression.
double EvictAroundWindow(const EvictionBudget& budget, EvictionPlan& plan);

}  // namespace qs::internal
