// Telling which format a file has, and reading it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "formats/csv.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

enum class Format : uint8_t {
  kJsonLines,
  kCsv,
  kTsv,
  kList,
  kHosts,
  kEnv,
  kJson,
  kYaml,
  kConsul,
  kEtcd,
};

inline bool IsTable(Format format) { return format == Format::kCsv || format == Format::kTsv; }

// As --format spells it.
std::string_view FormatName(Format format);
absl::StatusOr<Format> ParseFormat(std::string_view name);
// Only JSON Lines and the tables.
absl::StatusOr<Format> ParseExportFormat(std::string_view name);

// A table if the name says so, and otherwise JSON Lines.
Format TableOrJsonLines(std::string_view path);
// As "consul-backup.json" mentions kConsul.
bool FileNameMentions(std::string_view path, Format format);

struct ChosenFormat {
  Format format = Format::kJsonLines;
  bool given = false;  // By the user.
  // Set if the file is not JSON Lines and its name does not say what it is.
  std::optional<Format> likely = {};
  // The file is named as JSON, and its first record has fields that JSON Lines ignores.
  bool may_be_settings = false;
};

// Without `given`, a file that is not named as a table and starts with a record is JSON Lines. For
// any other the name decides. Nothing is consumed from `input`.
absl::StatusOr<ChosenFormat> ChooseFormat(Input& input, std::optional<Format> given,
                                          const Columns& columns);

// Of `layout`, only `require_line_end` applies to formats other than tables.
absl::Status ReadRecords(Input& input, const ChosenFormat& chosen, TableLayout layout,
                         const Columns& columns, const RecordVisitor& visit,
                         const NoteVisitor& note);

}  // namespace qs::program
