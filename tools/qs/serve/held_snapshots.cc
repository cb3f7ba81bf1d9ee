#include "serve/held_snapshots.h"

#include <algorithm>
#include <utility>

namespace qs::program {

void HeldSnapshots::Hold(Name name, std::shared_ptr<Snapshot> snapshot) {
  Map::node_type dropped;  // Destroyed outside the lock.
  const std::lock_guard lock(mu_);
  Held& held = held_[name];
  held.snapshot.swap(snapshot);
  held.until = Clock::now() + longest_pause_;
  if (held_.size() <= kMostHeld) return;
  dropped = held_.extract(std::min_element(held_.begin(), held_.end(), [](auto& a, auto& b) {
    return a.second.until < b.second.until;
  }));
}

std::shared_ptr<Snapshot> HeldSnapshots::Find(Name name) {
  const std::lock_guard lock(mu_);
  const auto found = held_.find(name);
  return found == held_.end() ? nullptr : found->second.snapshot;
}

std::vector<std::shared_ptr<Snapshot>> HeldSnapshots::TakeUnused() {
  const Clock::time_point now = Clock::now();
  std::vector<std::shared_ptr<Snapshot>> unused;
  const std::lock_guard lock(mu_);
  for (auto next = held_.begin(); next != held_.end();) {
    const auto held = next++;
    if (held->second.until <= now) unused.push_back(held_.extract(held).mapped().snapshot);
  }
  return unused;
}

}  // namespace qs::program
