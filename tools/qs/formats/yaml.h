// Reading a YAML mapping as records.
#pragma once

#include "absl/status/status.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

// Nested names are joined by slashes, and no scalar is converted: `no` and `1.10` stay as they are.
absl::Status ReadYaml(Input& input, const RecordVisitor& visit);

}  // namespace qs::program
