// How many calls of each kind a server has in progress.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "lib/rpc/server/throttled_log.h"
#include "qs/server.h"

namespace qs::internal {

enum class Limit : uint8_t {
  kReads,
  // Proxies' fetches are counted apart, so that this node's own readers cannot shut them out.
  kFetches,
  kFollowers,
  kWatchers,
  kWaits,
  kSnapshots,
  // Anyone may watch the health service, so its callers take no place of those with credentials.
  kHealthWatchers,
  kHealthChecks,
};

// Thread-safe.
class CallLimits {
 public:
  explicit CallLimits(const ServerOptions& options);

  // Takes a place, or logs and returns ResourceExhausted.
  absl::Status Enter(Limit limit);
  void Leave(Limit limit) { --kinds_[static_cast<size_t>(limit)].taken; }
  // ResourceExhausted while there is no free place.
  absl::Status Check(Limit limit) const;
  // Logs and returns ResourceExhausted, for a write that its root's queue has no room for.
  absl::Status RefuseWrite();

 private:
  struct Kind {
    const char* calls;
    const char* option;
    int places;
    std::atomic<int> taken = 0;
  };

  static absl::Status Full(const Kind& kind);

  std::array<Kind, 8> kinds_;  // In the order of Limit.
  ThrottledLog warnings_;
};

}  // namespace qs::internal
