// libFuzzer's entry point. Include it once in a program, and define Fuzz.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace qs::internal {

void Fuzz(std::string_view input);

inline void Require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "violated: %s\n", property);
  std::abort();
}

}  // namespace qs::internal

// NOLINTNEXTLINE(misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  qs::internal::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
