#include "lib/base/clock.h"

#include <ctime>

namespace qs::internal {
namespace {

absl::Duration Read(clockid_t id) {
  timespec now{};
  clock_gettime(id, &now);
  return absl::DurationFromTimespec(now);
}

class SystemClock final : public Clock {
 public:
  absl::Time Wall() const override { return absl::UnixEpoch() + Read(CLOCK_REALTIME); }
  absl::Duration Uptime() const override { return Read(CLOCK_BOOTTIME); }
};

}  // namespace

Clock& Clock::System() {
  static auto* const clock = new SystemClock;
  return *clock;
}

}  // namespace qs::internal
