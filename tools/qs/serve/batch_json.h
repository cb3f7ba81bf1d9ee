// The body of POST /v1/batch.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "qs/batch.h"

namespace qs::program {

// Refuses any field that it does not know, since a misspelt condition would otherwise be skipped.
absl::StatusOr<Batch> ParseBatchJson(std::string_view json);

}  // namespace qs::program
