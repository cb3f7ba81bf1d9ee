// The input is what a Redis client sends.
#include <string>
#include <vector>

#include "resp/glob.h"
#include "resp/parser.h"
#include "tests/fuzz/fuzzer.h"

namespace qs::internal {
namespace {

using program::ParseCommand;
using program::Parsed;
using Words = std::vector<std::string_view>;

constexpr size_t kMaxBytes = 512;

// However the bytes of a command are split between packets, the server must wait for the rest.
void CheckPrefixes(std::string_view command) {
  for (size_t size = 0; size < command.size(); ++size) {
    const std::string prefix(command.substr(0, size));  // So that ASan sees a read past its end.
    Words words;
    const Parsed parsed = ParseCommand(prefix, kMaxBytes, words);
    Require(parsed.state == Parsed::kIncomplete && words.empty(), "a prefix is incomplete");
    Require(parsed.bytes > size && parsed.bytes <= command.size(), "its bound is a true one");
  }
}

void CheckEncoding(const Words& words) {
  std::string encoded = "*" + std::to_string(words.size()) + "\r\n";
  for (const std::string_view word : words) {
    encoded.append("$" + std::to_string(word.size()) + "\r\n").append(word).append("\r\n");
  }
  Words again;
  const Parsed parsed = ParseCommand(encoded, encoded.size(), again);
  Require(parsed.state == Parsed::kComplete && parsed.bytes == encoded.size() && again == words,
          "a command survives encoding");
}

}  // namespace

void Fuzz(std::string_view input) {
  while (true) {
    Words words;
    const Parsed parsed = ParseCommand(input, kMaxBytes, words);
    Require(parsed.bytes <= kMaxBytes, "no command passes the limit");
    if (parsed.state != Parsed::kComplete) {
      return Require(
          words.empty() && (parsed.state == Parsed::kMalformed ? !parsed.error.empty()
                                                               : parsed.bytes > input.size()),
          "it says what is wrong or missing");
    }
    Require(parsed.bytes > 0 && parsed.bytes <= input.size(), "a command lies within the input");
    CheckPrefixes(input.substr(0, parsed.bytes));
    CheckEncoding(words);
    for (size_t i = 1; i < words.size(); ++i) {
      Require(!program::GlobMatches(words[i - 1], words[i]) ||
                  words[i].starts_with(program::GlobPrefix(words[i - 1])),
              "a match starts with the pattern's prefix");
    }
    input.remove_prefix(parsed.bytes);
  }
}

}  // namespace qs::internal
