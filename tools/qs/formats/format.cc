#include "formats/format.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "formats/document.h"
#include "formats/json.h"
#include "formats/json_document.h"
#include "formats/json_lines.h"
#include "formats/lines.h"
#include "formats/yaml.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using enum Format;

// In the order of the enum.
constexpr std::array<std::string_view, 10> kNames = {"jsonl", "csv",  "tsv",  "list",   "hosts",
                                                     "env",   "json", "yaml", "consul", "etcd"};

absl::StatusOr<Format> ParseOneOf(std::span<const std::string_view> names, std::string_view name) {
  std::string list;
  for (size_t i = 0; i < names.size(); ++i) {
    if (EqualsIgnoreCase(name, names[i])) return static_cast<Format>(i);
    list.append(i == 0 ? "" : ", ").append(names[i]);
  }
  return Invalid("{} is not one of {}", Quote(name), list);
}

std::string LowerFileName(std::string_view path) {
  return absl::AsciiStrToLower(Absl(path.substr(path.rfind('/') + 1)));
}

std::optional<Format> FormatByName(const std::string& name) {
  if (name.ends_with(".json")) return kJson;
  if (name.ends_with(".yaml") || name.ends_with(".yml")) return kYaml;
  if (name.ends_with(".env") || name.starts_with(".env.")) return kEnv;
  if (name == "hosts" || name == "hosts.txt" || name.ends_with(".hosts")) return kHosts;
  if (name.ends_with(".list") || name.ends_with(".lst")) return kList;
  return std::nullopt;
}

// A guess from the first lines of a file whose first line is no record of JSON Lines. It is
// kJsonLines if nothing fits better.
Format LikelyFormat(const std::vector<std::string>& lines) {
  const auto mentions = [&lines](const char* text) {
    return std::ranges::any_of(lines,
                               [text](const auto& line) { return absl::StrContains(line, text); });
  };
  const auto content = std::ranges::find_if(lines, [](const std::string& line) {
    return !line.starts_with('#') && !line.starts_with(';');
  });
  if (content == lines.end()) return kList;
  const std::string& line = *content;
  if (line.starts_with('[')) return mentions("\"flags\":") ? kConsul : kJson;
  if (line.starts_with('{')) {
    if (mentions("\"cluster_id\":") && mentions("\"header\":")) return kEtcd;
    const bool several = content + 1 != lines.end() && content[1].starts_with('{');
    return several || absl::StrContains(line, "\"key\"") ? kJsonLines : kJson;
  }
  if (IsHostsLine(line)) return kHosts;
  const size_t colon = (line + ' ').find(": ");
  if (line.starts_with("---") || colon < line.find_first_of("=,\t#")) return kYaml;
  if (IsEnvLine(line)) return kEnv;
  const std::string entry(Trim(line.substr(0, std::min(line.find('#'), line.find(" ;")))));
  if (absl::StrContains(entry, '\t')) return kTsv;
  if (entry.find_first_of(",;") != std::string::npos) return kCsv;
  return entry.find_first_of(" `<") == std::string::npos ? kList : kJsonLines;
}

// A name such as blocklist.txt is used for lists and for hosts files, and for price lists too.
bool MayBeBlocklist(const std::string& name) {
  return (name.ends_with(".txt") || !absl::StrContains(name, '.')) &&
         (FileNameMentions(name, kList) || FileNameMentions(name, kHosts));
}

// Settings on one line, two of which are called "key" and "value", cannot be told from a record.
absl::Status ReadPossibleSettings(Input& input, const RecordVisitor& visit,
                                  const NoteVisitor& note) {
  uint64_t records = 0;
  QS_RETURN_IF_ERROR(ReadJsonLines(input, Columns(), [&](Record record) {
    ++records;
    return visit(std::move(record));
  }));
  if (records == 1) {
    note(
        fmt::format("{} was read as one record, without its other fields; --format json gives a "
                    "key for each field",
                    input.name()));
  }
  return absl::OkStatus();
}

absl::Status ReadAs(Input& input, const ChosenFormat& chosen, const TableLayout& layout,
                    const Columns& columns, const RecordVisitor& visit, const NoteVisitor& note) {
  switch (chosen.format) {
    case kJsonLines:
      if (chosen.may_be_settings) return ReadPossibleSettings(input, visit, note);
      return ReadJsonLines(input, columns, visit);
    case kCsv:
    case kTsv:
      return ReadTable(input, layout, columns, visit, note);
    case kList:
      return ReadList(input, visit);
    case kHosts:
      return ReadHosts(input, visit);
    case kEnv:
      return ReadEnv(input, visit);
    case kYaml:
      return ReadYaml(input, visit);
    default:
      return ReadJsonDocument(input, chosen, columns, visit, note);
  }
}

}  // namespace

std::string_view FormatName(Format format) { return kNames[static_cast<size_t>(format)]; }

absl::StatusOr<Format> ParseFormat(std::string_view name) { return ParseOneOf(kNames, name); }

absl::StatusOr<Format> ParseExportFormat(std::string_view name) {
  return ParseOneOf(std::span(kNames).first(static_cast<size_t>(kTsv) + 1), name);
}

Format TableOrJsonLines(std::string_view path) {
  const std::string name = LowerFileName(path);
  if (name.ends_with(".csv")) return kCsv;
  return name.ends_with(".tsv") || name.ends_with(".tab") ? kTsv : kJsonLines;
}

bool FileNameMentions(std::string_view path, Format format) {
  return absl::StrContains(LowerFileName(path), Absl(FormatName(format)));
}

absl::StatusOr<ChosenFormat> ChooseFormat(Input& input, std::optional<Format> given,
                                          const Columns& columns) {
  if (given) return ChosenFormat{.format = *given, .given = true};
  if (const Format format = TableOrJsonLines(input.name()); IsTable(format)) {
    return ChosenFormat{format};
  }
  QS_ASSIGN_OR_RETURN(std::vector<std::string> lines, input.PeekLines(1, kMaxDocumentBytes));
  if (lines.empty()) return ChosenFormat{kJsonLines};
  const std::optional<Format> named = FormatByName(LowerFileName(input.name()));
  if (ParseJsonRecord(lines[0], columns).ok()) {
    return ChosenFormat{.format = kJsonLines,
                        .may_be_settings = named == kJson && columns == Columns() &&
                                           HasOtherFields(lines[0], columns)};
  }
  if (named) return ChosenFormat{*named};
  constexpr size_t kSampleLines = 1000;  // Blocklists start with long comments.
  lines = input.PeekLines(kSampleLines, kMaxDocumentBytes).value_or(lines);
  const Format likely = LikelyFormat(lines);
  if ((likely == kList || likely == kHosts) && MayBeBlocklist(LowerFileName(input.name()))) {
    return ChosenFormat{likely};
  }
  if (likely == kJsonLines) return ChosenFormat{kJsonLines};
  return ChosenFormat{.format = kJsonLines, .likely = likely};
}

absl::Status ReadRecords(Input& input, const ChosenFormat& chosen, TableLayout layout,
                         const Columns& columns, const RecordVisitor& visit,
                         const NoteVisitor& note) {
  const Format format = chosen.format;
  const bool has_columns = format == kJsonLines || format == kJson || IsTable(format);
  if (!has_columns && columns != Columns()) {
    return Invalid("--key-column and --value-column do not apply to the format {}",
                   FormatName(format));
  }
  layout.tsv = format == kTsv;
  const absl::Status status = ReadAs(input, chosen, layout, columns, visit, note);
  if (absl::IsInvalidArgument(status) && chosen.likely) {
    return Invalid("{0}; the likely format is {1}, so try --format {1}", Message(status),
                   FormatName(*chosen.likely));
  }
  QS_RETURN_IF_ERROR(status);
  const bool open_ended = format == kList || format == kHosts || format == kEnv || format == kYaml;
  if (open_ended && layout.require_line_end && input.unended()) return UnendedError(input);
  return absl::OkStatus();
}

}  // namespace qs::program
