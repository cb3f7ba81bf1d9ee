// Reader::ListWrites, answered from the log.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "lib/db/core.h"
#include "qs/history.h"

namespace qs::internal {

// Times and indexes are found by bisection, while a prefix or an author takes a walk through the
// log between them. Gives up with Cancelled once `abandoned` says so.
absl::StatusOr<WriteList> ListWrites(const Core& core, const WriteQuery& query,
                                     const std::function<bool()>& abandoned = nullptr);

}  // namespace qs::internal
