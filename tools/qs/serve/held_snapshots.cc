#include "serve/held_snapshots.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace qs::program {

HeldSnapshots::~HeldSnapshots() {
  {
    const std::lock_guard lock(mu_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void HeldSnapshots::Hold(Name name, std::shared_ptr<Snapshot> snapshot) {
  Map::node_type dropped;  // Destroyed outside the lock.
  const std::lock_guard lock(mu_);
  if (held_.empty()) changed_.notify_one();
  Held& held = held_[name];
  held.snapshot.swap(snapshot);
  held.until = Clock::now() + kLongestPause;
  if (held_.size() > kMostHeld) dropped = held_.extract(LeastRecentlyUsed());
  try {
    if (!thread_.joinable()) thread_ = std::thread([this] { DropUnused(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // The process is out of threads. The next call tries again, and kMostHeld applies meanwhile.
  }
}

std::shared_ptr<Snapshot> HeldSnapshots::Find(Name name) {
  const std::lock_guard lock(mu_);
  const auto found = held_.find(name);
  return found == held_.end() ? nullptr : found->second.snapshot;
}

HeldSnapshots::Map::iterator HeldSnapshots::LeastRecentlyUsed() {
  return std::min_element(held_.begin(), held_.end(), [](const auto& a, const auto& b) {
    return a.second.until < b.second.until;
  });
}

void HeldSnapshots::DropUnused() {
  std::unique_lock lock(mu_);
  while (!stopping_) {
    if (held_.empty()) {
      changed_.wait(lock);
      continue;
    }
    const auto oldest = LeastRecentlyUsed();
    if (const Clock::time_point until = oldest->second.until; until > Clock::now()) {
      changed_.wait_until(lock, until);
      continue;
    }
    // The last snapshot of data that a resync has replaced deletes its files, which takes time.
    Map::node_type dropped = held_.extract(oldest);
    lock.unlock();
    dropped = {};
    lock.lock();
  }
}

}  // namespace qs::program
