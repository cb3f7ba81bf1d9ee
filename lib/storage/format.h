// The numbers of the formats that docs/formats.md describes.
#pragma once

#include <cstdint>

namespace qs::internal {

// Data is marked with the oldest format that can hold it, so that an older qs keeps reading a
// database until a newer feature is used in it.
inline constexpr uint32_t kFirstFormat = 1;
// Adds a record's time of expiry, a log entry's author and message, and a deposed root's marker.
inline constexpr uint32_t kNewestFormat = 2;

}  // namespace qs::internal
