#pragma once

#include <string_view>

#include "absl/strings/ascii.h"

namespace qs::internal {

// `text` if it is a W3C traceparent, and otherwise nothing, so that it is safe in a log line.
inline std::string_view ValidTraceparent(std::string_view text) {
  constexpr std::string_view kShape = "00-00000000000000000000000000000000-0000000000000000-00";
  if (text.size() != kShape.size()) return {};
  for (size_t i = 0; i < text.size(); ++i) {
    const bool hex = absl::ascii_isxdigit(text[i]) && !absl::ascii_isupper(text[i]);
    if (kShape[i] == '-' ? text[i] != '-' : !hex) return {};
  }
  return text;
}

}  // namespace qs::internal
