// Making errors and passing them on.
#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "fmt/core.h"
#include "qs/status_macros.h"

namespace qs::program {

inline std::string Message(const absl::Status& status) { return std::string(status.message()); }

template <typename... Args>
absl::Status Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return absl::InvalidArgumentError(fmt::format(format, std::forward<Args>(args)...));
}

// Puts "`context`: " before an error's message.
inline absl::Status Within(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), fmt::format("{}: {}", context, Message(status))};
}

// The error that errno stands for, as "`context`: No such file or directory".
inline absl::Status SystemError(std::string_view context) {
  const std::string cause = std::generic_category().message(errno);
  return absl::FailedPreconditionError(fmt::format("{}: {}", context, cause));
}

}  // namespace qs::program
