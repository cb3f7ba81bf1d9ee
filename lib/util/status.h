// Passing errors up, and putting outside text into them.
#pragma once

#include <fmt/core.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "qs/status_macros.h"

namespace qs::internal {

// Older Abseil has a string_view of its own.
inline absl::string_view AbslView(std::string_view text) { return {text.data(), text.size()}; }
inline std::string Message(const absl::Status& status) { return std::string(status.message()); }

inline absl::Status Annotate(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), fmt::format("{}: {}", context, Message(status))};
}

// Quotes any bytes as one short, printable line.
inline std::string Quote(std::string_view text) {
  constexpr size_t kMaxBytes = 200;
  return fmt::format("\"{}\"{}", absl::CHexEscape(AbslView(text.substr(0, kMaxBytes))),
                     text.size() > kMaxBytes ? "..." : "");
}

// Whether a write was refused for a reason of its own, a failed condition or a limit. That does not
// fail the other writes of its group commit.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsAborted(status) || absl::IsInvalidArgument(status);
}

struct Requirement {
  bool met;
  const char* text;
};

// InvalidArgument with the text of the first requirement that is not met.
inline absl::Status Require(std::initializer_list<Requirement> requirements) {
  for (const auto& [met, text] : requirements) {
    if (!met) return absl::InvalidArgumentError(text);
  }
  return absl::OkStatus();
}

inline absl::Status ClosedError() { return absl::CancelledError("the reader is closed"); }

}  // namespace qs::internal
