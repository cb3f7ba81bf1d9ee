#include "lib/db/batch.h"
#include "lib/util/status.h"
#include "qs/security.h"

namespace qs {

absl::Status Grant::Check(const Batch& batch) const {
  if (prefixes.empty()) return absl::OkStatus();
  for (const Batch::Condition& condition : batch.conditions()) {
    QS_RETURN_IF_ERROR(internal::CheckAllowed(prefixes, condition.key));
  }
  for (const Batch::PrefixCondition& condition : batch.prefix_conditions()) {
    QS_RETURN_IF_ERROR(internal::CheckAllowed(prefixes, condition.prefix));
  }
  return internal::VisitChanges(batch, [this](const internal::BatchChange& change) {
    return internal::CheckAllowed(prefixes, change.key);
  });
}

}  // namespace qs
