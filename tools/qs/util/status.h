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

#define RETURN_IF_ERROR(expression)                                            \
  do {                                                                         \
    if (absl::Status returned = (expression); !returned.ok()) return returned; \
  } while (false)

// ASSIGN_OR_RETURN(const auto value, FunctionThatReturnsStatusOr());
#define ASSIGN_OR_RETURN(target, expression) \
  QS_ASSIGN_VIA(QS_JOIN(status_or_, __LINE__), target, expression)
#define QS_JOIN(a, b) QS_JOIN_EXPANDED(a, b)
#define QS_JOIN_EXPANDED(a, b) a##b
// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define QS_ASSIGN_VIA(temporary, target, expression) \
  auto temporary = (expression);                     \
  if (!temporary.ok()) return temporary.status();    \
  target = *std::move(temporary)
// NOLINTEND(bugprone-macro-parentheses)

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
