// Times in the attach library are microseconds of CLOCK_BOOTTIME, and kNoLimit is never.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>

#include "lib/attach/protocol.h"

namespace qs::internal::attach {

inline constexpr int64_t kMillisecond = 1000;
inline constexpr int64_t kSecond = 1000 * kMillisecond;
// A node's time beyond this is nonsense, and sums of such times could overflow.
inline constexpr int64_t kCenturies = int64_t{1} << 55;

inline int64_t Now() {
  timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * kSecond + now.tv_nsec / 1000;
}

inline int64_t After(int64_t time, int64_t micros) {
  return micros >= kNoLimit - time ? kNoLimit : time + micros;
}

// The time left, but at most `most`.
inline timespec Until(int64_t deadline, int64_t most) {
  const int64_t left = std::clamp<int64_t>(deadline - Now(), 0, most);
  return {left / kSecond, left % kSecond * 1000};
}

}  // namespace qs::internal::attach
