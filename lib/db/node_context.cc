#include "lib/db/node_context.h"

#include <utility>

#include "lib/util/logging.h"
#include "lib/util/process.h"

namespace qs::internal {

NodeContext::NodeContext(CoreOptions options)
    : options_(std::move(options)), id_(runtime().RandomId()), role_(options_.role) {}

void NodeContext::Log(LogLevel level, std::string line) const {
  // Nothing is logged during exit, when the host may have destroyed what its logger writes to.
  if (!Exiting()) internal::Log(options().log, level, std::move(line));
}

absl::Status NodeContext::CheckLeads() const {
  if (role() != Role::kRoot) {
    return absl::FailedPreconditionError(
        fmt::format("this node is a {}; only the root accepts writes", RoleName(role())));
  }
  const uint64_t later = deposed_by();
  if (later == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(fmt::format(
      "this root was deposed by generation {}, and takes no writes; use the new root, and "
      "serve this directory as its replica, or promote this one to have it lead again",
      later));
}

}  // namespace qs::internal
