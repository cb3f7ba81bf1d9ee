#include "resp/glob.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace qs::program {
namespace {

// Removes one byte, and the backslash that escapes it. One at the end stands for itself.
char TakeLiteral(std::string_view& pattern) {
  if (pattern[0] == '\\' && pattern.size() > 1) pattern.remove_prefix(1);
  const char literal = pattern[0];
  pattern.remove_prefix(1);
  return literal;
}

// `pattern` starts after a '['. The end of the pattern closes a set too.
bool TakeSet(std::string_view& pattern, uint8_t byte) {
  const bool negated = pattern.starts_with('^');
  pattern.remove_prefix(negated ? 1 : 0);
  bool listed = false;
  while (!pattern.empty() && pattern[0] != ']') {
    if (pattern[0] != '\\' && pattern.size() >= 3 && pattern[1] == '-') {
      const auto from = static_cast<uint8_t>(pattern[0]);
      const auto to = static_cast<uint8_t>(pattern[2]);
      listed |= byte >= std::min(from, to) && byte <= std::max(from, to);
      pattern.remove_prefix(3);
    } else {
      listed |= static_cast<uint8_t>(TakeLiteral(pattern)) == byte;
    }
  }
  pattern.remove_prefix(pattern.empty() ? 0 : 1);
  return listed != negated;
}

// Removes the element that stands for one byte, and returns whether that may be `byte`.
bool TakeElement(std::string_view& pattern, char byte) {
  const char first = pattern[0];
  if (first != '?' && first != '[') return TakeLiteral(pattern) == byte;
  pattern.remove_prefix(1);
  return first == '?' || TakeSet(pattern, static_cast<uint8_t>(byte));
}

}  // namespace

// After a mismatch only the last star needs to take one more byte, since whatever an earlier star
// could take in addition, the last can take in its place.
bool GlobMatches(std::string_view pattern, std::string_view text) {
  bool has_star = false;
  std::string_view after_star;
  size_t star_end = 0;
  for (size_t at = 0; at < text.size();) {
    if (pattern.starts_with('*')) {
      after_star = pattern = pattern.substr(1);
      if (pattern.empty()) return true;
      has_star = true;
      star_end = at;
    } else if (!pattern.empty() && TakeElement(pattern, text[at])) {
      ++at;
    } else if (has_star) {
      pattern = after_star;
      at = ++star_end;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*') == std::string_view::npos;
}

std::string GlobPrefix(std::string_view pattern) {
  std::string prefix;
  while (!pattern.empty() && pattern[0] != '*' && pattern[0] != '?' && pattern[0] != '[') {
    prefix += TakeLiteral(pattern);
  }
  return prefix;
}

}  // namespace qs::program
