// The snapshots from which the later pages of HTTP scans are read.
#pragma once

#include <chrono>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/time/time.h"
#include "qs/scan.h"

namespace qs::program {

// Holds snapshots of one database. HTTP callers never say that they have finished, so a snapshot
// is dropped once it has gone unused for a while, or is the least recently used of more than
// kMostHeld. Scans at one index share a snapshot, so only writes add to their number. Thread-safe.
class HeldSnapshots {
 public:
  static constexpr size_t kMostHeld = 1024;

  struct Name {
    uint64_t generation_id = 0;
    Index index = 0;

    auto operator<=>(const Name&) const = default;
  };

  explicit HeldSnapshots(absl::Duration longest_pause)
      : longest_pause_(absl::ToChronoMilliseconds(longest_pause)) {}

  // Starts to hold the snapshot, or renews the hold.
  void Hold(Name name, std::shared_ptr<Snapshot> snapshot);
  // Null if it is not held.
  std::shared_ptr<Snapshot> Find(Name name);
  // Stops holding those whose pause is over, and leaves it to the caller to destroy them.
  std::vector<std::shared_ptr<Snapshot>> TakeUnused();

 private:
  using Clock = std::chrono::steady_clock;
  struct Held {
    std::shared_ptr<Snapshot> snapshot;
    Clock::time_point until;
  };
  using Map = std::map<Name, Held>;

  const Clock::duration longest_pause_;
  std::mutex mu_;
  Map held_;
};

}  // namespace qs::program
