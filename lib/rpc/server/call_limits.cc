#include "lib/rpc/server/call_limits.h"

#include "lib/rpc/server_full.h"
#include "lib/util/status.h"

namespace qs::internal {

CallLimits::CallLimits(const ServerOptions& options)
    : kinds_{{{"reads", "max_calls", options.max_calls},
              {"fetches", "max_calls", options.max_calls},
              {"followers", "max_followers", options.max_followers},
              {"watchers", "max_watchers", options.max_watchers},
              {"waits", "max_waits", options.max_waits},
              {"snapshots and scans", "max_open_snapshots", options.max_open_snapshots},
              {"watchers of its health", "max_watchers", options.max_watchers},
              {"checks of its health", "fixed", 16384}}},
      warnings_(options.log) {}

absl::Status CallLimits::Enter(Limit limit) {
  Kind& kind = kinds_[static_cast<size_t>(limit)];
  for (int taken = kind.taken; taken < kind.places;) {
    if (kind.taken.compare_exchange_weak(taken, taken + 1)) return absl::OkStatus();
  }
  absl::Status full = Full(kind);
  warnings_.Warn(kind.calls, Message(full));
  return full;
}

absl::Status CallLimits::Check(Limit limit) const {
  const Kind& kind = kinds_[static_cast<size_t>(limit)];
  return kind.taken < kind.places ? absl::OkStatus() : Full(kind);
}

absl::Status CallLimits::RefuseWrite() {
  absl::Status full = absl::ResourceExhaustedError(fmt::format(
      "{}writes: too many are waiting for the disk or for etcd; nothing was written", kServerFull));
  warnings_.Warn("writes", Message(full));
  return full;
}

absl::Status CallLimits::Full(const Kind& kind) {
  return absl::ResourceExhaustedError(fmt::format(
      "{}{}: it is at its limit of {} ({})", kServerFull, kind.calls, kind.places, kind.option));
}

}  // namespace qs::internal
