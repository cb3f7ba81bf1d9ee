// Splits what a Redis client sends into commands. It needs only the standard library, so that the
// fuzzer builds without the rest of the program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace qs::program {

struct Parsed {
  enum State : uint8_t { kComplete, kIncomplete, kMalformed };

  State state;
  // The size of a complete command. An incomplete one is at least this long, so there is no point
  // in parsing it again before that much has arrived.
  size_t bytes = 0;
  std::string_view error = {};  // A literal.
};

// Parses the command at the front of `input`: an array of bulk strings, or a line of words without
// quotes. If it is complete, appends its words, as views into `input`; an empty command has none.
// A command is malformed as soon as it is known to be longer than `max_bytes`.
Parsed ParseCommand(std::string_view input, size_t max_bytes, std::vector<std::string_view>& words);

}  // namespace qs::program
