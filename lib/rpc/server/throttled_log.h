// Warnings that a flood of callers could otherwise repeat without end.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "lib/util/logging.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// Thread-safe.
class ThrottledLog {
 public:
  explicit ThrottledLog(Logger log) : log_(std::move(log)) {}

  // Logs `line`, unless a line with the same `cause` was logged in the last ten seconds. Returns
  // whether it did.
  bool Warn(std::string_view cause, std::string line) {
    {
      MutexLock lock(mu_);
      std::erase_if(quiet_until_, [](const auto& entry) { return entry.second.passed(); });
      if (!quiet_until_.emplace(cause, Deadline::After(absl::Seconds(10))).second) return false;
    }
    Log(log_, LogLevel::kWarning, std::move(line));
    return true;
  }

 private:
  const Logger log_;
  Mutex mu_;
  std::map<std::string, Deadline> quiet_until_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
