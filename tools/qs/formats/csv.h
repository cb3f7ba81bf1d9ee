// CSV and TSV, as spreadsheets read and write them.
//
// A cell that a spreadsheet would run as a formula is written with an apostrophe before it, and
// read without.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

struct TableLayout {
  // With a header, this is only the first one tried.
  char delimiter = ',';
  // Without one, a row is a key and a value.
  bool header = true;
};

// The header is the first line that names both `columns`. Lines above it are a title: they are
// skipped, and `on_title` is told how many there were.
absl::Status ReadTable(Input& input, const TableLayout& layout, const Columns& columns,
                       const RecordVisitor& visit, const std::function<void(uint64_t)>& on_title);

// One row with its line end. Fails for bytes that are not text.
absl::StatusOr<std::string> TableRow(std::string_view key, std::string_view value, char delimiter);

}  // namespace qs::program
