#include "lib/util/runtime.h"

#include <ctime>
#include <random>

namespace qs::internal {
namespace {

absl::Duration Read(clockid_t id) {
  timespec now{};
  clock_gettime(id, &now);
  return absl::DurationFromTimespec(now);
}

}  // namespace

Runtime& Runtime::System() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

absl::Time Runtime::Wall() const { return absl::UnixEpoch() + Read(CLOCK_REALTIME); }
absl::Duration Runtime::Uptime() const { return Read(CLOCK_BOOTTIME); }

uint64_t Runtime::RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

}  // namespace qs::internal
