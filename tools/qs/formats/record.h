// What the formats of import and export have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "util/io.h"

namespace qs::program {

// Room for the largest value with every byte escaped in JSON's longest way.
inline constexpr size_t kMaxLineBytes = size_t{100} << 20;
// For folders, and for a document's lists and mappings.
inline constexpr size_t kMaxNesting = 64;

struct Record {
  std::string key;
  std::string value = {};
  uint64_t line = 0;  // Where it starts; 0 if the format has no lines.
  absl::Time expires = absl::InfiniteFuture();
};

// An error ends the reading.
using RecordVisitor = std::function<absl::Status(Record)>;

// Is told of what was read in a way that the file's author may not expect.
using NoteVisitor = std::function<void(const std::string&)>;

// Names of a table's columns or an object's fields, in any case.
struct Columns {
  std::string key = "key";
  std::string value = "value";

  bool operator==(const Columns&) const = default;
};

// For a file that must be known to be complete, in a format that has no closing bracket.
inline absl::Status UnendedError(const Input& input) {
  return input.ErrorAt(input.line(),
                       "the last line has no line end, so it is ambiguous: the file may have been "
                       "cut short; if it is complete, add a line end");
}

}  // namespace qs::program
