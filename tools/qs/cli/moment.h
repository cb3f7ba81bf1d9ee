// A place in a database's history, as a user names it: an index or a time.
#pragma once

#include <string_view>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/reader.h"
#include "qs/types.h"

namespace qs::program {

using Moment = std::variant<Index, absl::Time>;

// A bare number is always an index. A time is RFC 3339, a date (its start in UTC), or a duration
// before now, as in "2h" or "3d ago".
absl::StatusOr<Moment> ParseMoment(std::string_view text);

// The last write at or before `moment`.
absl::StatusOr<Index> LastIndexUpTo(Reader& reader, const Moment& moment);
// The first write at or after `moment`, which may not have happened yet.
absl::StatusOr<Index> FirstIndexFrom(Reader& reader, const Moment& moment);

}  // namespace qs::program
