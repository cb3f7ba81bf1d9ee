#include "resp/parser.h"

#include <algorithm>

namespace qs::program {
namespace {

constexpr size_t kMaxInlineBytes = size_t{16} << 10;
constexpr size_t kMaxDigits = 9;
constexpr size_t kEmptyWordBytes = std::string_view("$0\r\n\r\n").size();
constexpr Parsed kTooLong = {Parsed::kMalformed, 0, "the command is too long"};

Parsed Need(size_t bytes, size_t max_bytes) {
  return bytes > max_bytes ? kTooLong : Parsed{Parsed::kIncomplete, bytes};
}

// Reads the number and line end that follow the type byte at `at`, and moves past them.
Parsed::State ReadLength(std::string_view input, size_t& at, size_t& length) {
  const size_t first = at + 1;
  size_t end = first;
  for (length = 0; end < input.size() && input[end] >= '0' && input[end] <= '9'; ++end) {
    if (end - first == kMaxDigits) return Parsed::kMalformed;
    length = length * 10 + static_cast<size_t>(input[end] - '0');
  }
  if (end + 2 > input.size()) return Parsed::kIncomplete;
  if (end == first || input[end] != '\r' || input[end + 1] != '\n') return Parsed::kMalformed;
  at = end + 2;
  return Parsed::kComplete;
}

Parsed ParseArray(std::string_view input, size_t max_bytes, std::vector<std::string_view>& words) {
  size_t at = 0;
  size_t left = 0;
  Parsed::State state = ReadLength(input, at, left);
  if (state == Parsed::kMalformed) return {state, 0, "invalid multibulk length"};
  for (; state == Parsed::kComplete && left > 0; --left) {
    if (at == input.size()) return Need(at + left * kEmptyWordBytes, max_bytes);
    if (input[at] != '$') return {Parsed::kMalformed, 0, "expected '$'"};
    size_t length = 0;
    state = ReadLength(input, at, length);
    if (state == Parsed::kMalformed) return {state, 0, "invalid bulk length"};
    if (state == Parsed::kIncomplete) break;
    const size_t end = at + length + 2;
    if (end > input.size()) return Need(end + (left - 1) * kEmptyWordBytes, max_bytes);
    if (input[end - 2] != '\r' || input[end - 1] != '\n') {
      return {Parsed::kMalformed, 0, "a bulk string is longer than it says"};
    }
    words.emplace_back(input.data() + at, length);
    at = end;
  }
  return state == Parsed::kComplete ? Parsed{state, at} : Need(input.size() + 1, max_bytes);
}

Parsed ParseLine(std::string_view input, size_t max_bytes, std::vector<std::string_view>& words) {
  max_bytes = std::min(max_bytes, kMaxInlineBytes);
  const size_t end = input.substr(0, max_bytes).find('\n');
  if (end == std::string_view::npos) return Need(input.size() + 1, max_bytes);
  constexpr std::string_view kSpaces = " \t\r";
  const std::string_view line = input.substr(0, end);
  // Taking a quote as part of a key would answer for another key than was meant.
  if (line.find_first_of("\"'") != std::string_view::npos) {
    return {Parsed::kMalformed, 0, "an inline command may not have quotes"};
  }
  for (size_t at = line.find_first_not_of(kSpaces); at != std::string_view::npos;) {
    const size_t word_end = std::min(line.find_first_of(kSpaces, at), line.size());
    words.push_back(line.substr(at, word_end - at));
    at = line.find_first_not_of(kSpaces, word_end);
  }
  return {Parsed::kComplete, end + 1};
}

}  // namespace

Parsed ParseCommand(std::string_view input, size_t max_bytes,
                    std::vector<std::string_view>& words) {
  input = input.substr(0, max_bytes);
  const size_t before = words.size();
  const Parsed parsed = input.starts_with('*') ? ParseArray(input, max_bytes, words)
                                               : ParseLine(input, max_bytes, words);
  if (parsed.state != Parsed::kComplete) words.resize(before);
  return parsed;
}

}  // namespace qs::program
