#include "lib/proxy/sliding_window.h"

#include <algorithm>

namespace qs::internal {

double EvictAroundWindow(const EvictionBudget& budget, EvictionPlan& plan) {
  double kept = plan.bytes();
  const auto exceeds = [&](double limit) { return kept * budget.disk_per_byte > limit; };
  const auto target = [&](double limit) { return kEvictionTarget * limit / budget.disk_per_byte; };
  // Unpinned values also make way for the pinned ones that found no room.
  const double goal =
      std::min(target(budget.soft_limit), target(budget.hard_limit) - budget.pinned_waiting);

  kept -= plan.Drop(Tier::kUnread, kept - goal);
  // A bulk import fills the window with values that nobody reads. Those that are read do not make
  // way for it yet.
  const double ordinary = plan.Drop(Tier::kOrdinary, kept - budget.unread_in_window - goal);
  kept -= ordinary;
  if (exceeds(budget.full - budget.waiting)) kept -= plan.Drop(Tier::kUnreadInWindow, kept - goal);
  // The rest of the window goes only at the hard limit, and only after all that is outside it.
  if (exceeds(budget.hard_limit - budget.waiting)) {
    kept -= plan.Drop(Tier::kOrdinary, ordinary + std::max(kept - goal, 0.0)) - ordinary;
  }
  if (exceeds(budget.hard_limit - budget.waiting)) kept -= plan.Drop(Tier::kWindow, kept - goal);
  if (exceeds(budget.hard_limit)) {
    kept -= plan.Drop(Tier::kPinned, kept - target(budget.hard_limit));
  }
  return kept;
}

}  // namespace qs::internal
