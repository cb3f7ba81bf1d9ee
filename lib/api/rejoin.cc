#include "lib/api/rejoin.h"

#include <algorithm>

#include "lib/storage/directory.h"
#include "lib/util/status.h"
#include "qs/client.h"

namespace qs::internal {
namespace {

absl::StatusOr<NodeStats> StatsOfRoot(const std::string& dir, const Marker& marker) {
  const NodeOptions node{.hot_table_bytes = 0, .read_only = true};
  std::unique_ptr<Node> root;
  if (marker.etcd != 0) {
    QS_ASSIGN_OR_RETURN(root, Replica::Open({.dir = dir, .node = node}));
  } else {
    QS_ASSIGN_OR_RETURN(root, Store::Open({.dir = dir, .node = node}));
  }
  return root->Stats();
}

// For a root that was down while it was replaced. 0 if no upstream shows a later generation.
uint64_t AskUpstreams(const ReplicaOptions& options, const NodeStats& ours) {
  const absl::Duration share = absl::Seconds(5) / static_cast<int64_t>(options.upstreams.size());
  for (const std::string& address : options.upstreams) {
    if (IsArchiveUrl(address)) continue;
    const auto client = Client::Connect({.address = address,
                                         .security = options.security,
                                         .database = options.database,
                                         .timeout = share,
                                         .discovery = options.discovery});
    const absl::StatusOr<NodeStats> theirs = client.ok() ? (*client)->Stats() : client.status();
    if (theirs.ok() && theirs->database_id == ours.database_id &&
        theirs->position.generation > ours.position.generation) {
      return theirs->position.generation;
    }
  }
  return 0;
}

}  // namespace

absl::Status RejoinIfReplaced(const ReplicaOptions& options, const NodeEnvironment& environment) {
  const absl::StatusOr<Marker> found = Directory::ReadMarker(options.dir);
  if (!found.ok() || found->role != Role::kRoot || found->data == 0 || options.upstreams.empty() ||
      options.node.read_only) {
    return absl::OkStatus();
  }
  uint64_t later = found->deposed_by;
  if (later == 0 && !environment.dialer) {
    QS_ASSIGN_OR_RETURN(const NodeStats ours, StatsOfRoot(options.dir, *found));
    later = AskUpstreams(options, ours);
  }
  if (later == 0) {
    return absl::FailedPreconditionError(fmt::format(
        "{} belongs to a root, not a replica, and no upstream shows a later generation; if it was "
        "promoted, serve it as a root",
        Quote(options.dir)));
  }
  QS_ASSIGN_OR_RETURN(
      const auto directory,
      Directory::Open(options.dir, Role::kRoot, environment.env, options.node.lock_timeout));
  return directory->Commit({.role = Role::kReplica,
                            .data = directory->marker().data,
                            .deposed_by = std::max(later, directory->marker().deposed_by)});
}

}  // namespace qs::internal
