// Claims that watchers and followers have on a node's log.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "lib/util/mutex.h"
#include "lib/util/runtime.h"
#include "qs/types.h"

namespace qs::internal {

// Asks that the log not be trimmed ahead of those who are reading it. Thread-safe.
class LogHolds {
 public:
  class Hold {
   public:
    explicit Hold(const Runtime& clock) : clock_(clock) {}

    // Keeps the entries after `index`. A hold that is not renewed lapses, so a stalled reader
    // costs nothing for long.
    void Renew(Index index);
    // Renews the hold at the same index, unless it has lapsed.
    void Prolong();
    void Release() { lapses_at_seconds_ = 0; }

   private:
    friend class LogHolds;
    const Runtime& clock_;
    std::atomic<Index> index_ = 0;
    std::atomic<int64_t> lapses_at_seconds_ = 0;
  };

  explicit LogHolds(const Runtime& clock) : clock_(clock) {}

  std::shared_ptr<Hold> NewHold();
  // The lowest index held.
  std::optional<Index> Lowest();

 private:
  const Runtime& clock_;
  Mutex mu_;
  std::vector<std::weak_ptr<Hold>> holds_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
