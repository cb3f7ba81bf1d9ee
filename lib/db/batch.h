// The limits of <qs/types.h>, for those who take a batch one operation at a time.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "absl/status/status.h"

namespace qs::internal {

// Both give InvalidArgument, and name the limit.
absl::Status ValidateOperation(std::string_view key, std::optional<std::string_view> value);
absl::Status ValidateBatchSize(size_t bytes);

}  // namespace qs::internal
