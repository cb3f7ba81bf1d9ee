// Reading and writing the small pieces of text that people type and read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace qs::program {

// Some builds of Abseil have a string_view of their own.
inline absl::string_view Absl(std::string_view text) { return {text.data(), text.size()}; }

std::string_view Trim(std::string_view text);
std::string_view WithoutLineEnd(std::string_view line);
// Joining files leaves the later ones' byte-order marks at the start of a line.
std::string_view WithoutByteOrderMark(std::string_view line);
bool EqualsIgnoreCase(std::string_view a, std::string_view b);

// UTF-8 without a zero byte.
bool IsText(std::string_view bytes);

// One line that is safe for a terminal or a log: control characters and bytes that are not UTF-8
// become \n, \t, \r or \xNN.
std::string OneLine(std::string_view bytes);
// As OneLine, but doubles backslashes, so that different bytes never look the same.
std::string Escape(std::string_view bytes);
// For a message: in quotes, and cut short if long.
std::string Quote(std::string_view bytes);

// Leaves letters, digits and "-._~/:" as they are.
std::string PercentEncode(std::string_view bytes);

absl::StatusOr<uint64_t> ParseCount(std::string_view text);
absl::StatusOr<double> ParseShare(std::string_view text);             // "0.05" or "5%".
absl::StatusOr<uint64_t> ParseSize(std::string_view text);            // "200GiB".
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);  // "500ms" or "7d".

// RFC 3339, as in "2030-01-31T09:30:00Z".
absl::StatusOr<absl::Time> ParseTimestamp(std::string_view text);
// RFC 3339 in UTC, to the microsecond.
std::string Timestamp(absl::Time time);

// The form that ParseSize reads back exactly.
std::string ExactSize(uint64_t bytes);
// "1.5 GiB".
std::string RoundedSize(uint64_t bytes);
// "1.5ms", or "unknown" if it is infinite.
std::string RoundedDuration(absl::Duration duration);
// "1 key", "2 keys".
std::string Counted(uint64_t count, std::string_view noun);

}  // namespace qs::program
