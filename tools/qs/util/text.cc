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
  absl::Duration duration;
  if (!absl::ParseDuration(absl::StrReplaceAll(Absl(text), {{" ", ""}}), &duration) ||
      duration < absl::ZeroDuration()) {
    return Invalid("{} is not a time such as 500ms or 1h30m (units: ms, s, m, h)", Quote(text));
  }
  // Keeps every deadline within the range of the standard clocks.
  if (duration > absl::Hours(24) * 365 * 100) return Invalid("{} is too long", Quote(text));
  return duration;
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
