#include "formats/csv.h"

#include <csv.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "qs/types.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr uint64_t kMaxTitleLines = 50;
constexpr size_t kMaxColumns = 16384;  // As in spreadsheets.
constexpr size_t kNowhere = std::string_view::npos;

using Row = std::vector<std::string>;

bool IsNegativeNumber(std::string_view text) {
  return text.size() > 1 && text[0] == '-' && text.find_first_not_of("0123456789.", 1) == kNowhere;
}

// Also true with apostrophes in front, so that removing one undoes adding one.
bool LooksLikeFormula(std::string_view text) {
  const size_t start = text.find_first_not_of("' ");
  return start != kNowhere && std::string_view("=+-@\t\r\n").find(text[start]) != kNowhere &&
         !IsNegativeNumber(text);
}

std::string FromCell(std::string cell) {
  if (cell.starts_with('\'') && LooksLikeFormula(std::string_view(cell).substr(1)))
    cell.erase(0, 1);
  return cell;
}

std::string ToCell(std::string_view text) {
  std::string cell = LooksLikeFormula(text) ? "'" : "";
  cell += text;
  // Any delimiter is quoted, since a spreadsheet picks its own by locale.
  if (cell.find_first_of("\",;\t\r\n") == kNowhere && Trim(cell).size() == cell.size()) return cell;
  std::string quoted(csv_write(nullptr, 0, cell.data(), cell.size()), '\0');
  csv_write(quoted.data(), quoted.size(), cell.data(), cell.size());
  return quoted;
}

// libcsv, fed a line at a time.
class RowParser {
 public:
  RowParser(char delimiter, bool trim_spaces) {
    csv_init(&parser_, kStrict);
    csv_set_delim(&parser_, delimiter);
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
      return Invalid("a quote is never closed");
    }
    while (!line.empty()) {
      line.remove_prefix(Parse(line));
      if (line.empty()) break;
      if (parser_.quoted != 0) {
        return Invalid("text follows a closing quote; inside quotes, write a quote twice");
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
Row Split(std::string_view line, char delimiter, bool trim_spaces) {
  RowParser parser(delimiter, trim_spaces);
  absl::StatusOr<std::optional<Row>> row = parser.Feed(line);
  if (row.ok() && !*row) row = parser.Feed("");
  return row.ok() ? row->value_or(Row()) : Row();
}

absl::StatusOr<std::optional<Header>> MatchHeader(std::string_view line, char delimiter,
                                                  const Columns& columns) {
  const Row cells = Split(line, delimiter, /*trim_spaces=*/true);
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
  const Row exact = Split(line, delimiter, /*trim_spaces=*/false);
  header.padded = exact.size() != cells.size() || exact[header.key] != cells[header.key] ||
                  exact[header.value] != cells[header.value];
  return header;
}

absl::StatusOr<Header> FindHeader(Input& input, char delimiter, const Columns& columns,
                                  const std::function<void(uint64_t)>& on_title) {
  std::string first_text;
  uint64_t title_lines = 0;
  while (title_lines <= kMaxTitleLines) {
    ASSIGN_OR_RETURN(const std::string_view line, input.ReadLine(kMaxLineBytes));
    if (line.empty()) break;
    if (line.find_first_not_of(",; \t\r\n") == kNowhere) continue;
    for (const char candidate : {delimiter, ',', ';', '\t', '|'}) {
      const absl::StatusOr<std::optional<Header>> header = MatchHeader(line, candidate, columns);
      if (!header.ok()) return input.ErrorAt(input.line(), Message(header.status()));
      if (!*header) continue;
      if (title_lines > 0) on_title(title_lines);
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

// None for a blank row.
absl::StatusOr<std::optional<Record>> ToRecord(Row row, const Header& header) {
  const auto empty = [](const std::string& cell) { return cell.empty(); };
  if (std::all_of(row.begin(), row.end(), empty) || (row.size() == 1 && Trim(row[0]).empty())) {
    return std::nullopt;
  }
  if (row.size() <= std::max(header.key, header.value)) {
    return Invalid("the row has {}, but there are {} columns", Counted(row.size(), "cell"),
                   header.width);
  }
  if (row.size() > header.width &&
      !std::all_of(row.begin() + static_cast<ptrdiff_t>(header.width), row.end(), empty)) {
    return Invalid("the row has {} cells, but there are {} columns; quote a cell that holds {}",
                   row.size(), header.width, Quote({&header.delimiter, 1}));
  }
  return Record{.key = FromCell(row[header.key]), .value = FromCell(std::move(row[header.value]))};
}

}  // namespace

absl::Status ReadTable(Input& input, const TableLayout& layout, const Columns& columns,
                       const RecordVisitor& visit, const std::function<void(uint64_t)>& on_title) {
  Header header{.delimiter = layout.delimiter};
  if (layout.header) {
    ASSIGN_OR_RETURN(header, FindHeader(input, layout.delimiter, columns, on_title));
  }
  RowParser parser(header.delimiter, header.padded);
  uint64_t row_line = input.line() + 1;
  for (bool ended = false; !ended;) {
    ASSIGN_OR_RETURN(const std::string_view line, input.ReadLine(kMaxLineBytes));
    ended = line.empty();
    absl::StatusOr<std::optional<Row>> row = parser.Feed(line);
    if (!row.ok()) return input.ErrorAt(row_line, Message(row.status()));
    if (!*row) continue;
    absl::StatusOr<std::optional<Record>> record = ToRecord(std::move(**row), header);
    if (!record.ok()) return input.ErrorAt(row_line, Message(record.status()));
    if (*record) {
      (*record)->line = row_line;
      RETURN_IF_ERROR(visit(**record));
    }
    row_line = input.line() + 1;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> TableRow(std::string_view key, std::string_view value, char delimiter) {
  if (!IsText(key) || !IsText(value)) {
    return Invalid("CSV and TSV cannot hold {} {}, which is not UTF-8 text; use --format jsonl",
                   IsText(key) ? "the value of" : "the key", Quote(key));
  }
  return ToCell(key) + delimiter + ToCell(value) + '\n';
}

}  // namespace qs::program
