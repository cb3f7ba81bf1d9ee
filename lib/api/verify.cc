// Comparing two live nodes by their digests at one index.
#include <utility>

#include "lib/util/deadline.h"
#include "lib/util/status.h"
#include "qs/recovery.h"

namespace qs {
namespace {

using internal::Deadline;

// Digests `first` now and `second` at the same index.
absl::StatusOr<Comparison> Compare(Reader& first, Reader& second, Deadline deadline) {
  QS_ASSIGN_OR_RETURN(const Digest a, first.GetDigest());
  QS_RETURN_IF_ERROR(second.WaitFor(a.index, deadline.remaining()));
  QS_ASSIGN_OR_RETURN(const Digest b, second.GetDigest(a.index));
  return Comparison{a, b};
}

}  // namespace

absl::StatusOr<Comparison> Verify(Reader& a, Reader& b, absl::Duration timeout) {
  QS_RETURN_IF_ERROR(a.WaitUntilReady(timeout));
  QS_RETURN_IF_ERROR(b.WaitUntilReady(timeout));
  QS_ASSIGN_OR_RETURN(const NodeStats a_stats, a.Stats());
  QS_ASSIGN_OR_RETURN(const NodeStats b_stats, b.Stats());
  // One node is digested at its current index, and the other at that index from its history. A
  // proxy has no history, so it goes first. Otherwise the node that is behind does, since it may
  // never catch up. If the other's history does not reach back that far, the two change places.
  const auto leads = [](const Position& p) { return std::pair(p.role != Role::kProxy, p.index); };
  const Deadline deadline = Deadline::After(timeout);
  for (bool swapped = leads(b_stats.position) < leads(a_stats.position), retried = false;;
       swapped = !swapped, retried = true) {
    absl::StatusOr<Comparison> result = swapped ? Compare(b, a, deadline) : Compare(a, b, deadline);
    if (result.ok() && swapped) std::swap(result->a, result->b);
    if (!absl::IsOutOfRange(result.status()) || (retried && deadline.passed())) return result;
  }
}

}  // namespace qs
