// Reading memory that another thread or process may be writing.
#pragma once

#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

#if defined(__SANITIZE_THREAD__)
#define QS_THREAD_SANITIZER
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define QS_THREAD_SANITIZER
#endif
#endif

namespace qs::internal {

inline constexpr size_t kLineBytes = 64;
inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// A node trusts its own memory. Another process checks every offset and size before it uses one.
enum class Bounds : bool { kTrusted, kChecked };

// Starts to load the cache line at `address`.
inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch.
}

// As under any seqlock, a reader may copy bytes while they are overwritten, and then discards them.
// ThreadSanitizer accepts that only of atomics, which are several times slower than memcpy.
#ifdef QS_THREAD_SANITIZER
inline void CopyRacily(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) {
    const char byte = __atomic_load_n(static_cast<const char*>(from) + i, __ATOMIC_RELAXED);
    __atomic_store_n(static_cast<char*>(to) + i, byte, __ATOMIC_RELAXED);
  }
}
inline std::string ViewRacily(const char* from, size_t bytes) {
  std::string copy(bytes, '\0');
  CopyRacily(copy.data(), from, bytes);
  return copy;
}
#else
inline void CopyRacily(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
inline std::string_view ViewRacily(const char* from, size_t bytes) { return {from, bytes}; }
#endif

}  // namespace qs::internal
