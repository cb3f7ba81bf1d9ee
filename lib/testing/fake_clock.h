#pragma once

#include <atomic>
#include <cstdint>

#include "lib/util/runtime.h"

namespace qs::internal {

// Moves only when told to. Thread-safe.
class FakeClock final : public Runtime {
 public:
  absl::Time Wall() const override { return absl::FromUnixMicros(wall_micros_); }
  absl::Duration Uptime() const override { return absl::Microseconds(uptime_micros_.load()); }

  void Advance(absl::Duration duration) {
    uptime_micros_ += absl::ToInt64Microseconds(duration);
    JumpWall(duration);
  }
  // As when someone sets the date.
  void JumpWall(absl::Duration duration) { wall_micros_ += absl::ToInt64Microseconds(duration); }

 private:
  std::atomic<int64_t> wall_micros_ = 1'700'000'000'000'000;
  std::atomic<int64_t> uptime_micros_ = 1'000'000'000;
};

}  // namespace qs::internal
