// zstd, one frame at a time.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace qs::internal {

// None unless that saves at least a sixteenth, which passes over data that is compressed already.
std::optional<std::string> Compress(std::string_view bytes, int level);

// Allocates `length` bytes and no more. DataLoss unless the frame holds exactly that many.
absl::StatusOr<std::string> Decompress(std::string_view frame, size_t length);

}  // namespace qs::internal
