// The snapshots from which the later pages of HTTP scans are read.
#pragma once

#include <chrono>
#include <compare>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "qs/scan.h"

namespace qs::program {

// Holds snapshots of one database. HTTP callers never say that they have finished, so a snapshot
// is dropped once it has gone unused for kLongestPause, or is the least recently used of more than
// kMostHeld. Scans at one index share a snapshot, so only writes add to their number. Thread-safe.
class HeldSnapshots {
 public:
  static constexpr std::chrono::seconds kLongestPause{60};
  static constexpr size_t kMostHeld = 1024;

  struct Name {
    uint64_t generation_id = 0;
    Index index = 0;

    auto operator<=>(const Name&) const = default;
  };

  HeldSnapshots() = default;
  HeldSnapshots(const HeldSnapshots&) = delete;
  HeldSnapshots& operator=(const HeldSnapshots&) = delete;
  ~HeldSnapshots();

  // Starts to hold the snapshot, or renews the hold.
  void Hold(Name name, std::shared_ptr<Snapshot> snapshot);
  // Null if it is not held.
  std::shared_ptr<Snapshot> Find(Name name);

 private:
  using Clock = std::chrono::steady_clock;
  struct Held {
    std::shared_ptr<Snapshot> snapshot;
    Clock::time_point until;
  };
  using Map = std::map<Name, Held>;

  // Needs the lock, and at least one snapshot.
  Map::iterator LeastRecentlyUsed();
  void DropUnused();

  std::mutex mu_;
  std::condition_variable changed_;
  Map held_;
  bool stopping_ = false;
  std::thread thread_;  // Started by the first Hold.
};

}  // namespace qs::program
