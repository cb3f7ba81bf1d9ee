// CSV and TSV, as spreadsheets read and write them.
//
// A cell that a spreadsheet would run as a formula is written with 'qs: before it, and read
// without. An apostrophe alone would do for spreadsheets, but other files have cells that start so.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

struct TableLayout {
  // Without one, the header or the first row decides.
  std::optional<char> delimiter;
  // A tab is the delimiter wherever it can be.
  bool tsv = false;
  // Without one, a row is a key and a value.
  bool header = true;
  // Without them, a quote is only text.
  bool quotes = true;
  // An apostrophe alone before a formula is dropped too.
  bool strip_apostrophes = false;
  // Refuses a last line without a line end, which may have been cut short. Otherwise it gets a
  // note.
  bool require_line_end = false;
};

// One character, or "tab".
absl::StatusOr<char> ParseDelimiter(std::string_view text);

// The header is the first line that names both `columns`. Lines above it are a title, and skipped.
absl::Status ReadTable(Input& input, const TableLayout& layout, const Columns& columns,
                       const RecordVisitor& visit, const NoteVisitor& note);

// One row with its line end. Fails for bytes that are not text.
absl::StatusOr<std::string> TableRow(std::string_view key, std::string_view value, char delimiter);

}  // namespace qs::program
