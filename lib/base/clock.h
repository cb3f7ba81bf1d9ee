// Two kinds of time: the replaceable Clock that dates data, and real deadlines for waits.
#pragma once

#include <algorithm>
#include <chrono>
#include <compare>

#include "absl/time/time.h"

namespace qs::internal {

class Clock {
 public:
  static Clock& System();
  virtual ~Clock() = default;

  // May jump either way.
  virtual absl::Time Wall() const = 0;
  // Since the machine started, suspended time included. Never jumps.
  virtual absl::Duration Uptime() const = 0;
};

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
