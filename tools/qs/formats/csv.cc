#include "formats/csv.h"

#include <csv.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "qs/types.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr uint64_t kMaxTitleLines = 50;
constexpr size_t kMaxColumns = 16384;  // As in spreadsheets.
constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kFormulaGuard = "'qs:";
constexpr std::string_view kQuoteHint = "if quotes are only text, add --no-quotes";

using Row = std::vector<std::string>;

bool IsNegativeNumber(std::string_view text) {
  return text.size() > 1 && text[0] == '-' && text.find_first_not_of("0123456789.", 1) == kNowhere;
}

// Whether a formula starts after any of the characters `skipped`.
bool LooksLikeFormula(std::string_view text, std::string_view skipped) {
  const size_t start = text.find_first_not_of(skipped);
  return start != kNowhere && std::string_view("=+-@\t\r\n").find(text[start]) != kNowhere &&
         !IsNegativeNumber(text);
}

// Also true with guards in front, so that removing one undoes adding one.
bool NeedsGuard(std::string_view text) {
  while (text.starts_with(kFormulaGuard)) text.remove_prefix(kFormulaGuard.size());
  return LooksLikeFormula(text, " ");
}

std::string FromCell(std::string cell, bool strip_apostrophes) {
  const std::string_view text = cell;
  if (text.starts_with(kFormulaGuard) && NeedsGuard(text)) {
    cell.erase(0, kFormulaGuard.size());
  } else if (strip_apostrophes && text.starts_with('\'') &&
             LooksLikeFormula(text.substr(1), "' ")) {
    cell.erase(0, 1);
  }
  return cell;
}

bool NamesBoth(const Row& cells, const Columns& columns) {
  const auto has = [&cells](const std::string& name) {
    return std::ranges::any_of(cells,
                               [&](const auto& cell) { return EqualsIgnoreCase(cell, name); });
  };
  return has(columns.key) && has(columns.value);
}

std::string ToCell(std::string_view text, bool always_quote = false) {
  std::string cell(NeedsGuard(text) ? kFormulaGuard : "");
  cell += text;
  // Any delimiter is quoted, since a spreadsheet picks its own by locale.
  const bool plain =
      cell.find_first_of("\",;|\t\r\n") == kNowhere && Trim(cell).size() == cell.size();
  if (plain && !always_quote) return cell;
  std::string quoted(csv_write(nullptr, 0, cell.data(), cell.size()), '\0');
  csv_write(quoted.data(), quoted.size(), cell.data(), cell.size());
  return quoted;
}

// libcsv, fed a line at a time.
class RowParser {
 public:
  RowParser(char delimiter, bool quotes, bool trim_spaces) {
    csv_init(&parser_, kStrict);
    csv_set_delim(&parser_, delimiter);
    if (!quotes) csv_set_quote(&parser_, '\0');  // No line has that byte.
    csv_set_blk_size(&parser_, size_t{64} << 10);
    if (trim_spaces) {
      csv_set_space_func(&parser_, [](unsigned char c) { return c == ' ' ? 1 : 0; });
    } else {
      csv_set_space_func(&parser_, [](unsigned char) { return 0; });
    }
  }
  RowParser(const RowParser&) = delete;
  RowParser& operator=(const RowParser&) = delete;
  ~RowParser() { csv_free(&parser_); }

  // Returns the row that `line` completes, if any. An empty line is the end of the input.
  absl::StatusOr<std::optional<Row>> Feed(std::string_view line) {
    if (line.empty() && csv_fini(&parser_, OnCell, OnRowEnd, this) != 0) {
      return Invalid("a quote is never closed; {}", kQuoteHint);
    }
    while (!line.empty()) {
      line.remove_prefix(Parse(line));
      if (line.empty()) break;
      if (parser_.quoted != 0) {
        return Invalid("text follows a closing quote; inside quotes, write a quote twice, or {}",
                       kQuoteHint);
      }
      // A quote in a cell that does not start with one, as in 5" or {"a":1}, can only be itself.
      csv_set_opts(&parser_, 0);
      const size_t taken = Parse(line.substr(0, 1));
      csv_set_opts(&parser_, kStrict);
      if (taken == 0) return Invalid("{}", csv_strerror(csv_error(&parser_)));
      line.remove_prefix(taken);
    }
    if (too_wide_) return Invalid("the row has more than {} cells", kMaxColumns);
    if (row_bytes_ + parser_.entry_pos > kMaxBatchBytes) {
      return Invalid("the row is larger than {}; is a quote left open?", ExactSize(kMaxBatchBytes));
    }
    if (!std::exchange(complete_, false)) return std::nullopt;
    row_bytes_ = 0;
    return std::exchange(row_, {});
  }

 private:
  // Reports blank lines too, so that every line outside quotes completes a row.
  static constexpr unsigned char kStrict = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;

  size_t Parse(std::string_view text) {
    return csv_parse(&parser_, text.data(), text.size(), OnCell, OnRowEnd, this);
  }

  static void OnCell(void* data, size_t size, void* context) {
    auto& self = *static_cast<RowParser*>(context);
    self.too_wide_ = self.row_.size() == kMaxColumns;
    if (self.too_wide_) return;
    self.row_.emplace_back(std::string_view(static_cast<const char*>(data), size));
    self.row_bytes_ += size;
  }

  static void OnRowEnd(int, void* context) { static_cast<RowParser*>(context)->complete_ = true; }

  csv_parser parser_ = {};
  Row row_;
  size_t row_bytes_ = 0;
  bool complete_ = false;
  bool too_wide_ = false;
};

struct Header {
  char delimiter = ',';
  size_t key = 0;
  size_t value = 1;
  size_t width = 2;
  // Spaces around the header's own cells show that they are layout, not data.
  bool padded = false;
};

// The cells of a line that is a whole row, and otherwise none.
Row Split(std::string_view line, char delimiter, bool quotes, bool trim_spaces) {
  RowParser parser(delimiter, quotes, trim_spaces);
  absl::StatusOr<std::optional<Row>> row = parser.Feed(line);
  if (row.ok() && !*row) row = parser.Feed("");
  return row.ok() ? row->value_or(Row()) : Row();
}

// The delimiters to try, the likeliest first.
std::string Delimiters(const TableLayout& layout) {
  if (layout.delimiter) return {*layout.delimiter};
  return layout.tsv ? "\t,;|" : ",;\t|";
}

// The delimiter that makes a key and a value of `line`, the first of a table without a header.
absl::StatusOr<char> ChooseDelimiter(std::string_view line, const TableLayout& layout) {
  const std::string candidates = Delimiters(layout);
  std::string fitting;
  std::string doubtful;  // These leave a quote in the key, as a comma does for a;"1,5".
  for (const char candidate : candidates) {
    Row cells = Split(line, candidate, layout.quotes, /*trim_spaces=*/false);
    if (cells.empty()) {  // A quoted value may go on in the next line.
      cells = Split(std::string(line) + '"', candidate, layout.quotes, /*trim_spaces=*/false);
    }
    while (cells.size() > 2 && cells.back().empty()) cells.pop_back();
    if (candidate == '\t' && layout.tsv && cells.size() > 1) return candidate;
    if (cells.size() != 2) continue;
    (layout.quotes && cells[0].find('"') != kNowhere ? doubtful : fitting) += candidate;
  }
  if (fitting.empty()) fitting = doubtful;
  if (fitting.size() > 1) {
    return Invalid("both {} and {} split the row into two cells; choose with --delimiter",
                   Quote(fitting.substr(0, 1)), Quote(fitting.substr(1, 1)));
  }
  return fitting.empty() ? candidates[0] : fitting[0];
}

absl::StatusOr<std::optional<Header>> MatchHeader(std::string_view line, char delimiter,
                                                  bool quotes, const Columns& columns) {
  const Row cells = Split(line, delimiter, quotes, /*trim_spaces=*/true);
  Header header{.delimiter = delimiter, .key = kNowhere, .value = kNowhere};
  for (size_t i = 0; i < cells.size(); ++i) {
    if (!cells[i].empty()) header.width = i + 1;
    for (auto [name, column] :
         {std::pair(&columns.key, &header.key), {&columns.value, &header.value}}) {
      if (!EqualsIgnoreCase(Trim(cells[i]), *name)) continue;
      if (*column != kNowhere) return Invalid("two columns are named {}", Quote(*name));
      *column = i;
    }
  }
  if (header.key == kNowhere || header.value == kNowhere) return std::nullopt;
  const Row exact = Split(line, delimiter, quotes, /*trim_spaces=*/false);
  header.padded = exact.size() != cells.size() || exact[header.key] != cells[header.key] ||
                  exact[header.value] != cells[header.value];
  return header;
}

absl::StatusOr<Header> FindHeader(Input& input, const TableLayout& layout, const Columns& columns,
                                  const NoteVisitor& note) {
  std::string first_text;
  uint64_t title_lines = 0;
  while (title_lines <= kMaxTitleLines) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, input.ReadLine(kMaxLineBytes));
    if (line.empty()) break;
    if (line.find_first_not_of(",; \t\r\n") == kNowhere) continue;
    for (const char candidate : Delimiters(layout)) {
      const absl::StatusOr<std::optional<Header>> header =
          MatchHeader(line, candidate, layout.quotes, columns);
      if (!header.ok()) return input.ErrorAt(input.line(), Message(header.status()));
      if (!*header) continue;
      if (title_lines > 0)
        note(fmt::format("skipped {} above the header", Counted(title_lines, "line")));
      return **header;
    }
    if (title_lines++ == 0) first_text = Quote(Trim(line));
  }
  if (title_lines == 0) return Invalid("{} is empty", input.name());
  return input.ErrorAt(
      1, fmt::format("found {}, but no header with the columns {} and {}; name others with "
                     "--key-column and --value-column, or add --no-header",
                     first_text, Quote(columns.key), Quote(columns.value)));
}

// A header quotes both names or neither, so quoting only one makes a record of them.
bool RepeatsHeader(std::string_view line, const Header& header, bool quotes,
                   const Columns& columns) {
  constexpr size_t kLongestHeader = size_t{64} << 10;
  if (line.size() > kLongestHeader) return false;
  const std::string lower = absl::AsciiStrToLower(Absl(line));
  const auto has = [&lower](const std::string& text) {
    return lower.find(absl::AsciiStrToLower(text)) != kNowhere;
  };
  return has(columns.key) && has(columns.value) &&
         has('"' + columns.key + '"') == has('"' + columns.value + '"') &&
         NamesBoth(Split(WithoutByteOrderMark(line), header.delimiter, quotes, header.padded),
                   columns);
}

// None for a blank row.
absl::StatusOr<std::optional<Record>> ToRecord(Row row, const Header& header,
                                               const TableLayout& layout) {
  const auto empty = [](const std::string& cell) { return cell.empty(); };
  if (std::all_of(row.begin(), row.end(), empty) || (row.size() == 1 && Trim(row[0]).empty())) {
    return std::nullopt;
  }
  if (row.size() < header.width) {
    return Invalid("the row has {}, but there are {} columns with {} between them",
                   Counted(row.size(), "cell"), header.width, Quote({&header.delimiter, 1}));
  }
  if (row.size() > header.width &&
      !std::all_of(row.begin() + static_cast<ptrdiff_t>(header.width), row.end(), empty)) {
    return Invalid("the row has {} cells, but there are {} columns; quote a cell that holds {}",
                   row.size(), header.width, Quote({&header.delimiter, 1}));
  }
  return Record{.key = FromCell(row[header.key], layout.strip_apostrophes),
                .value = FromCell(std::move(row[header.value]), layout.strip_apostrophes)};
}

}  // namespace

absl::StatusOr<char> ParseDelimiter(std::string_view text) {
  if (text == "\\t" || EqualsIgnoreCase(text, "tab")) return '\t';
  if (text.size() == 1 && IsText(text) && text.find_first_of("\"\r\n") == kNowhere) return text[0];
  return Invalid("{} is not tab or one ASCII character other than a quote or line end",
                 Quote(text));
}

absl::Status ReadTable(Input& input, const TableLayout& layout, const Columns& columns,
                       const RecordVisitor& visit, const NoteVisitor& note) {
  Header header;
  if (layout.header) {
    QS_ASSIGN_OR_RETURN(header, FindHeader(input, layout, columns, note));
  }
  std::string_view line;
  uint64_t row_line = 0;
  do {
    row_line = input.line() + 1;
    QS_ASSIGN_OR_RETURN(line, input.ReadLine(kMaxLineBytes));
  } while (!layout.header && !line.empty() &&
           Trim(line).find_first_not_of(Delimiters(layout)) == kNowhere);
  if (!layout.header) {
    const absl::StatusOr<char> delimiter = ChooseDelimiter(line, layout);
    if (!delimiter.ok()) return input.ErrorAt(row_line, Message(delimiter.status()));
    header.delimiter = *delimiter;
  }

  RowParser parser(header.delimiter, layout.quotes, header.padded);
  uint64_t long_rows = 0;  // Those of several lines.
  std::string first_long_row;
  bool unended = false;
  while (true) {
    unended |= !line.empty() && line.find_first_of("\r\n") == kNowhere;
    if (unended && layout.require_line_end) return UnendedError(input);
    if (layout.header && input.line() == row_line &&
        RepeatsHeader(line, header, layout.quotes, columns)) {
      return input.ErrorAt(row_line,
                           "the header is repeated, as when files are joined; remove it, or if it "
                           "is a record, quote only one of the two names");
    }
    absl::StatusOr<std::optional<Row>> row = parser.Feed(line);
    if (!row.ok()) return input.ErrorAt(row_line, Message(row.status()));
    if (*row) {
      if (input.line() > row_line && long_rows++ == 0) {
        first_long_row = fmt::format("lines {} to {}", row_line, input.line());
      }
      absl::StatusOr<std::optional<Record>> record = ToRecord(std::move(**row), header, layout);
      if (!record.ok()) return input.ErrorAt(row_line, Message(record.status()));
      if (*record) {
        (*record)->line = row_line;
        QS_RETURN_IF_ERROR(visit(std::move(**record)));
      }
      row_line = input.line() + 1;
    }
    if (line.empty()) break;
    QS_ASSIGN_OR_RETURN(line, input.ReadLine(kMaxLineBytes));
  }
  if (unended) {
    note(fmt::format("the last row of {} has no line end, so the file may have been cut short",
                     input.name()));
  }
  // Many programs write TSV without quoting, and then a stray quote takes in the rows below it.
  if (header.delimiter == '\t' && long_rows > 0) {
    note(fmt::format("quotes join several lines into {}, first {}; {}", Counted(long_rows, "row"),
                     first_long_row, kQuoteHint));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> TableRow(std::string_view key, std::string_view value, char delimiter) {
  if (!IsText(key) || !IsText(value)) {
    return Invalid("CSV and TSV cannot hold {} {}, which is not UTF-8 text; use --format jsonl",
                   IsText(key) ? "the value of" : "the key", Quote(key));
  }
  const bool like_header =
      value.size() <= Columns().value.size() &&
      NamesBoth({std::string(WithoutByteOrderMark(key)), std::string(value)}, Columns());
  return ToCell(key, /*always_quote=*/like_header) + delimiter + ToCell(value) + '\n';
}

}  // namespace qs::program
