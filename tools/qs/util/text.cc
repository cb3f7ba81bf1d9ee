#include "util/text.h"

#include <algorithm>
#include <array>
#include <boost/locale/utf.hpp>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "util/status.h"

namespace qs::program {
namespace {

namespace utf = boost::locale::utf;

struct Unit {
  std::string_view name;
  uint64_t bytes;
};
constexpr std::array<Unit, 5> kBinaryUnits = {
    {{"TiB", 1ULL << 40}, {"GiB", 1ULL << 30}, {"MiB", 1ULL << 20}, {"KiB", 1ULL << 10}, {"B", 1}}};
constexpr std::array<Unit, 5> kDecimalUnits = {
    {{"TB", 1'000'000'000'000}, {"GB", 1'000'000'000}, {"MB", 1'000'000}, {"kB", 1'000}, {"", 1}}};

bool IsCharacter(utf::code_point code) { return code != utf::illegal && code != utf::incomplete; }
bool IsControl(utf::code_point code) { return code < 0x20 || (code >= 0x7f && code < 0xa0); }

std::string EscapeControls(std::string_view bytes, std::string_view backslash) {
  std::string out;
  out.reserve(bytes.size());
  for (const char *next = bytes.data(), *end = next + bytes.size(); next != end;) {
    const char* start = next;
    const utf::code_point code = utf::utf_traits<char>::decode(next, end);
    if (code == '\\') {
      out += backslash;
    } else if (code == '\n') {
      out += "\\n";
    } else if (code == '\t') {
      out += "\\t";
    } else if (code == '\r') {
      out += "\\r";
    } else if (IsCharacter(code) && !IsControl(code)) {
      out.append(start, next);
    } else {
      out += fmt::format("\\x{:02x}", static_cast<uint8_t>(*start));
      next = start + 1;
    }
  }
  return out;
}

}  // namespace

std::string_view Trim(std::string_view text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(Absl(text));
  return {trimmed.data(), trimmed.size()};
}

std::string_view WithoutLineEnd(std::string_view line) {
  return line.substr(0, line.find_last_not_of("\r\n") + 1);
}

std::string_view WithoutByteOrderMark(std::string_view line) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  return line.substr(line.starts_with(kMark) ? kMark.size() : 0);
}

bool EqualsIgnoreCase(std::string_view a, std::string_view b) {
  return absl::EqualsIgnoreCase(Absl(a), Absl(b));
}

bool IsText(std::string_view bytes) {
  for (const char *next = bytes.data(), *end = next + bytes.size(); next != end;) {
    const utf::code_point code = utf::utf_traits<char>::decode(next, end);
    if (code == 0 || !IsCharacter(code)) return false;
  }
  return true;
}

std::string OneLine(std::string_view bytes) { return EscapeControls(bytes, "\\"); }

std::string Escape(std::string_view bytes) { return EscapeControls(bytes, "\\\\"); }

std::string Quote(std::string_view bytes) {
  constexpr size_t kMostBytes = 80;
  return fmt::format("\"{}{}\"", OneLine(bytes.substr(0, kMostBytes)),
                     bytes.size() > kMostBytes ? "..." : "");
}

std::string PercentEncode(std::string_view bytes) {
  std::string out;
  for (const char c : bytes) {
    if (absl::ascii_isalnum(c) || std::string_view("-._~/:").find(c) != std::string_view::npos) {
      out += c;
    } else {
      out += fmt::format("%{:02X}", static_cast<uint8_t>(c));
    }
  }
  return out;
}

absl::StatusOr<uint64_t> ParseCount(std::string_view text) {
  uint64_t count = 0;
  if (!absl::SimpleAtoi(Absl(text), &count)) {
    return Invalid("{} is not a whole number from 0 up", Quote(text));
  }
  return count;
}

absl::StatusOr<double> ParseShare(std::string_view text) {
  const bool percent = text.ends_with('%');
  double number = 0;
  if (absl::SimpleAtod(Absl(text.substr(0, text.size() - (percent ? 1 : 0))), &number)) {
    const double share = percent ? number / 100 : number;
    if (share >= 0 && share <= 1) return share;
  }
  return Invalid("{} is not a share such as 0.05 or 5%", Quote(text));
}

absl::StatusOr<uint64_t> ParseSize(std::string_view text) {
  const std::string_view size = Trim(text);
  const size_t digits = std::min(size.find_first_not_of("0123456789."), size.size());
  double number = 0;
  if (absl::SimpleAtod(Absl(size.substr(0, digits)), &number)) {
    for (const auto& units : {kBinaryUnits, kDecimalUnits}) {
      for (const Unit& unit : units) {
        if (!EqualsIgnoreCase(Trim(size.substr(digits)), unit.name)) continue;
        if (unit.bytes == 1 && number != std::floor(number)) break;
        const double bytes = std::round(number * static_cast<double>(unit.bytes));
        if (bytes > 0x1p60) return Invalid("{} is too large", Quote(text));
        return static_cast<uint64_t>(bytes);
      }
    }
  }
  return Invalid("{} is not a size such as 200GiB (units: B, KiB, MiB, GiB, TiB, kB, MB, GB, TB)",
                 Quote(text));
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  std::string rest = absl::StrReplaceAll(Absl(text), {{" ", ""}});
  // Abseil's longest unit is the hour.
  uint32_t days = 0;
  if (const size_t unit = rest.find('d');
      unit != std::string::npos && absl::SimpleAtoi(rest.substr(0, unit), &days)) {
    rest = "0h" + rest.substr(unit + 1);
  }
  absl::Duration duration;
  if (!absl::ParseDuration(rest, &duration) || duration < absl::ZeroDuration()) {
    return Invalid("{} is not a time such as 500ms or 1h30m (units: ms, s, m, h, d)", Quote(text));
  }
  duration += absl::Hours(24) * days;
  // Keeps every deadline within the range of the standard clocks.
  if (duration > absl::Hours(24) * 365 * 100) return Invalid("{} is too long", Quote(text));
  return duration;
}

absl::StatusOr<absl::Time> ParseTimestamp(std::string_view text) {
  constexpr size_t kDateBytes = 10;
  std::string spelled(text);
  // RFC 3339 allows a space after the date, and `date --rfc-3339` prints one.
  if (spelled.size() > kDateBytes && spelled[kDateBytes] == ' ') spelled[kDateBytes] = 'T';
  absl::Time time;
  // Abseil also reads words such as "infinite-past", and years of any length.
  if (spelled.find_first_not_of("0123456789") != 4 || !IsText(spelled) ||
      !absl::ParseTime(absl::RFC3339_full, spelled, &time, nullptr)) {
    return Invalid("{} is not a time such as 2030-01-31T09:30:00Z", Quote(text));
  }
  return time;
}

std::string Timestamp(absl::Time time) {
  return absl::FormatTime("%E4Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
}

std::string ExactSize(uint64_t bytes) {
  for (const Unit& unit : kBinaryUnits) {
    if (bytes != 0 && bytes % unit.bytes == 0) {
      return fmt::format("{}{}", bytes / unit.bytes, unit.name);
    }
  }
  return "0B";
}

std::string RoundedSize(uint64_t bytes) {
  for (const Unit& unit : kBinaryUnits) {
    if (unit.bytes > 1 && bytes >= unit.bytes) {
      return fmt::format("{:.1f} {}", static_cast<double>(bytes) / static_cast<double>(unit.bytes),
                         unit.name);
    }
  }
  return fmt::format("{} B", bytes);
}

std::string RoundedDuration(absl::Duration duration) {
  if (duration == absl::InfiniteDuration()) return "unknown";
  return absl::FormatDuration(absl::Trunc(duration, absl::Microseconds(100)));
}

std::string Counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace qs::program
