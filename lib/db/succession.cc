#include "lib/db/succession.h"

#include <algorithm>
#include <utility>

#include "lib/db/core.h"
#include "lib/storage/generation_step.h"
#include "lib/storage/generations.h"
#include "lib/util/status.h"

namespace qs::internal {

absl::Status CheckPromotable(Core& core) {
  const auto refuse = [](const char* reason) { return absl::FailedPreconditionError(reason); };
  if (core.role() == Role::kProxy) return refuse("a proxy lacks most values; promote a replica");
  if (core.core_options().on_etcd) {
    return refuse("this root is on etcd; to leave etcd, stop all roots and promote a directory");
  }
  if (core.options().read_only) return refuse("this node was opened only to read");
  QS_RETURN_IF_ERROR(core.db().damage());
  return core.ready() ? absl::OkStatus() : refuse("this replica is incomplete: it never caught up");
}

absl::Status PromoteCore(Core& core, uint64_t min_generation) {
  return core.db().ChangeLineage([&](Database& db) -> absl::Status {
    QS_RETURN_IF_ERROR(CheckPromotable(core));
    // A call that timed out may be sent again, and must not start yet another generation.
    if (core.CheckLeads().ok() && min_generation <= db.lineage()->generation())
      return absl::OkStatus();
    QS_RETURN_IF_ERROR(StartGeneration(db, std::max(min_generation, core.deposed_by() + 1)));
    core.BecomeRoot();
    core.Log(LogLevel::kInfo, fmt::format("promoted to the root of generation {} at index {}",
                                          db.lineage()->generation(), db.index()));
    return absl::OkStatus();
  });
}

absl::Status NoteGeneration(Core& core, uint64_t database, uint64_t generation,
                            std::string_view teller) {
  // Most callers bring no news, and should not wait for a commit to learn that.
  if (core.role() != Role::kRoot || generation <= core.position().generation)
    return absl::OkStatus();
  return core.db().ChangeMarker([&](Directory& directory, const Database& db) -> absl::Status {
    const ReachedPosition ours = db.reached_position();
    if (database == 0 || database != ours.database || generation <= ours.generation) {
      return absl::OkStatus();
    }
    QS_RETURN_IF_ERROR(CheckGenerationStep(ours.generation, generation));
    if (generation > core.deposed_by()) {
      core.set_deposed_by(generation);
      core.freshness().Reset();
      core.Log(LogLevel::kError,
               fmt::format("{} (told by {})", Message(core.CheckLeads()), teller));
      core.notifier().RequestHeartbeat();
    }
    Marker marker = directory.marker();
    if (directory.read_only() || marker.deposed_by == core.deposed_by()) return absl::OkStatus();
    marker.deposed_by = core.deposed_by();
    return directory.Commit(marker);
  });
}

absl::StatusOr<uint64_t> BindToEtcd(Core& core) {
  Marker marker;
  QS_RETURN_IF_ERROR(core.db().ChangeMarker([&](Directory& directory, const Database& /*db*/) {
    marker = directory.marker();
    if (marker.etcd == 0) marker.etcd = core.runtime().RandomId();
    return directory.Commit(marker);
  }));
  return marker.etcd;
}

absl::StatusOr<bool> SetAsideBefore(const NodeContext& node, const Database& next, Database& old) {
  if (node.deposed_by() == 0) {
    if (node.role() != Role::kReplica) return false;
    // The old root may be gone for good, so its last writes are worth keeping. A failure to keep
    // them is only logged, because it must not stop a replica from following.
    const absl::StatusOr<std::string> kept = SetAsideFromLog(old, *next.lineage());
    const std::string line =
        kept.ok() ? *kept
                  : "cannot keep the writes that the new root lacks: " + Message(kept.status());
    if (!line.empty()) node.Log(LogLevel::kWarning, line);
    return kept.ok();
  }
  const absl::StatusOr<std::string> line = SetAside(old, *next.lineage());
  QS_RETURN_IF_ERROR(Annotate(line.status(), "cannot set aside the deposed root's writes"));
  if (!line->empty()) node.Log(LogLevel::kWarning, *line);
  return true;
}

void NoteRejoined(NodeContext& node, Directory& directory, uint64_t generation) {
  if (node.deposed_by() == 0 || generation < node.deposed_by()) return;
  node.set_deposed_by(0);
  Marker marker = directory.marker();
  if (directory.read_only() || std::exchange(marker.deposed_by, 0) == 0) return;
  directory.Commit(marker).IgnoreError();  // If this fails, the next Open tries again.
}

}  // namespace qs::internal
