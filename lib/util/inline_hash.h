// Hash, for the one path on which a call costs too much. It is slow to compile.
#pragma once

#include <cstdint>
#include <string_view>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace qs::internal {

// Longer input is hashed by a call whatever the compiler is told.
inline constexpr size_t kMaxInlineHashBytes = 128;

inline uint64_t InlineHash(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace qs::internal
