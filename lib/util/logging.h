// Writing to the host's log without flooding it.
#pragma once

#include <string>
#include <utility>
#include "lib/util/deadline.h"
#include "lib/util/status.h"
#include "qs/types.h"

namespace qs::internal {

// Replaces control characters, since the line may quote a peer.
inline void Log(const Logger& logger, LogLevel level, std::string line) {
  if (!logger) return;
  for (char& c : line) {
    if (static_cast<unsigned char>(c) < ' ' || c == '\x7f') c = '?';
  }
  logger(level, line);
}

// Allows something at most once in each `period`. Not thread-safe.
class Throttle {
 public:
  explicit Throttle(absl::Duration period) : period_(period) {}

  // With `force`, allows it in any case. Either way, a true result starts a new period.
  bool Allow(bool force = false) {
    if (!force && !next_.passed()) return false;
    next_ = Deadline::After(period_);
    return true;
  }

 private:
  absl::Duration period_;
  Deadline next_ = Deadline::Now();
};

// Picks out the results of a repeated activity that are worth a log line. Not thread-safe.
class StatusChanges {
 public:
  // One fault may be worded anew each time, as when the message names a new file. So a change of
  // the message alone counts only once in each `period`.
  explicit StatusChanges(absl::Duration period) : throttle_(period) {}

  bool IsNew(const absl::Status& status) {
    const absl::Status last = std::exchange(last_, status);
    return status != last && throttle_.Allow(/*force=*/status.code() != last.code());
  }

 private:
  Throttle throttle_;
  absl::Status last_;
};

}  // namespace qs::internal
