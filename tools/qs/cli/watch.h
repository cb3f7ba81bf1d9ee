// The cursors that `qs watch` prints, and takes back as --after.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "qs/stats.h"
#include "qs/types.h"

namespace qs::program {

std::string CursorText(const Cursor& cursor);
// Also takes "now", an index, and GENERATION_ID:INDEX. `now` is where the watched node stands.
absl::StatusOr<Cursor> ParseWatchCursor(const std::string& text, const Position& now);

}  // namespace qs::program
