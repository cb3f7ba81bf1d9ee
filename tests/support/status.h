// Assertions and matchers for absl::Status, absl::StatusOr and qs::Result.
#pragma once

#include <ostream>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "qs/types.h"

namespace qs {

// Values run to megabytes, so a failure shows only their start.
inline void PrintTo(const Entry& entry, std::ostream* out) {
  *out << ::testing::PrintToString(entry.value.substr(0, 40)) << " (" << entry.value.size()
       << " B) at index " << entry.index;
}

inline void PrintTo(const Result& result, std::ostream* out) {
  if (!result.ok()) {
    *out << result.status();
  } else if (!result->has_value()) {
    *out << "absent";
  } else {
    PrintTo(**result, out);
  }
}

}  // namespace qs

namespace qs::test {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// For steps that a test cannot go on without. An error throws, which GoogleTest reports as the
// test's failure, so call these on the test's own thread.
inline void Must(const absl::Status& status, const char* file = __builtin_FILE(),
                 int line = __builtin_LINE()) {
  if (!status.ok()) {
    throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " +
                             status.ToString());
  }
}
template <typename T>
T Must(absl::StatusOr<T> result, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  Must(result.status(), file, line);
  return *std::move(result);
}

// The next three match a Status or a StatusOr.
MATCHER_P(StatusIs, code, "has the code " + absl::StatusCodeToString(code)) {
  *result_listener << "whose status is " << StatusOf(arg);
  return StatusOf(arg).code() == code;
}

// `message` matches a std::string.
MATCHER_P2(StatusIs, code, message,
           "has the code " + absl::StatusCodeToString(code) + " and a message that " +
               ::testing::DescribeMatcher<std::string>(message)) {
  *result_listener << "whose status is " << StatusOf(arg);
  return StatusOf(arg).code() == code &&
         ::testing::Value(std::string(StatusOf(arg).message()), message);
}

MATCHER_P(FailsWith, message,
          "is an error whose message " + ::testing::DescribeMatcher<std::string>(message)) {
  *result_listener << "whose status is " << StatusOf(arg);
  return !StatusOf(arg).ok() && ::testing::Value(std::string(StatusOf(arg).message()), message);
}

MATCHER_P(IsOkAndHolds, inner, "is OK with the expected value") {
  if (!arg.ok()) {
    *result_listener << "whose status is " << arg.status();
    return false;
  }
  *result_listener << "which holds " << ::testing::PrintToString(*arg) << " ";
  return ::testing::ExplainMatchResult(inner, *arg, result_listener);
}

// The next three match a Result.
MATCHER(IsAbsent, "is absent") { return arg.ok() && !arg->has_value(); }

MATCHER_P(Holds, value, "holds " + ::testing::PrintToString(std::string(value).substr(0, 40))) {
  return arg.ok() && arg->has_value() && (*arg)->value == value;
}

MATCHER_P2(Holds, value, index,
           "holds " + ::testing::PrintToString(Entry{value, static_cast<Index>(index)})) {
  return arg.ok() && arg->has_value() && (*arg)->value == value &&
         (*arg)->index == static_cast<Index>(index);
}

}  // namespace qs::test

#define EXPECT_OK(expression) EXPECT_EQ(::qs::test::StatusOf(expression), ::absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::qs::test::StatusOf(expression), ::absl::OkStatus())
