#include "lib/db/read_errors.h"

#include "absl/strings/match.h"
#include "lib/db/core.h"
#include "lib/util/status.h"

namespace qs::internal {

absl::Status CountReadError(Core& core, absl::Status error) {
  // A failed fetch is Unavailable too, but only a node that is ready makes one.
  const bool refused = absl::IsUnavailable(error) &&
                       (!core.ready() || absl::StartsWith(error.message(), AbslView(kStaleView)));
  core.counters().Increment(refused ? Counter::kReadsRefused : Counter::kReadsFailed);
  return error;
}

}  // namespace qs::internal
