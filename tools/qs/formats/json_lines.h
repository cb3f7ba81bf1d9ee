// Reading JSON Lines.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

// Reads one object. A value that is not a string is taken as the JSON text that spells it, so no
// number is rounded.
absl::StatusOr<Record> ParseJsonRecord(std::string_view text, const Columns& columns);

// Whether that object has a field that ParseJsonRecord ignores.
bool HasOtherFields(std::string_view text, const Columns& columns);

// Reads one such object a line.
absl::Status ReadJsonLines(Input& input, const Columns& columns, const RecordVisitor& visit);

}  // namespace qs::program
