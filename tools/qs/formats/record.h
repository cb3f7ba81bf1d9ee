// What the formats of import and export have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"

namespace qs::program {

// Room for the largest value with every byte escaped in JSON's longest way.
inline constexpr size_t kMaxLineBytes = size_t{100} << 20;

// `given` unless it is empty, and otherwise "csv", "tsv" or "jsonl" by the file's name.
inline std::string ChooseFormat(const std::string& given, const std::string& file) {
  if (!given.empty()) return given;
  const std::string name = absl::AsciiStrToLower(file);
  if (name.ends_with(".csv")) return "csv";
  return name.ends_with(".tsv") || name.ends_with(".tab") ? "tsv" : "jsonl";
}

struct Record {
  std::string key;
  std::string value;
  uint64_t line = 0;  // Where it starts.
};

// An error ends the reading.
using RecordVisitor = std::function<absl::Status(const Record&)>;

// Names of a table's columns or an object's fields, in any case.
struct Columns {
  std::string key = "key";
  std::string value = "value";
};

}  // namespace qs::program
