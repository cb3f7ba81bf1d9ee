// The end of a wait. It is in real time, because threads block on it; data is dated by the Runtime.
#pragma once

#include <algorithm>
#include <chrono>
#include <compare>

#include "absl/time/time.h"

namespace qs::internal {

class Deadline {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  static Deadline After(absl::Duration timeout) {
    // Ten years stand for infinity, so that no arithmetic overflows.
    const absl::Duration bounded = std::clamp(timeout, absl::ZeroDuration(), absl::Hours(87'600));
    return Deadline(std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(bounded));
  }
  static Deadline Now() { return Deadline(std::chrono::steady_clock::now()); }
  static Deadline Never() { return After(absl::InfiniteDuration()); }

  TimePoint time() const { return time_; }
  absl::Duration elapsed() const { return absl::FromChrono(Now().time_ - time_); }
  absl::Duration remaining() const { return std::max(-elapsed(), absl::ZeroDuration()); }
  bool passed() const { return Now().time_ >= time_; }

  auto operator<=>(const Deadline&) const = default;

 private:
  explicit Deadline(TimePoint time) : time_(time) {}

  TimePoint time_;
};

}  // namespace qs::internal
