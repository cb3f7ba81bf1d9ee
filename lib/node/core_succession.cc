// How a core comes to lead, ceases to, and rejoins as a follower.
#include <algorithm>

#include "lib/base/status.h"
#include "lib/node/core.h"
#include "lib/storage/generation_step.h"
#include "lib/storage/succession.h"

namespace qs::internal {

absl::Status Core::CheckLeads() const {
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

absl::Status Core::NoteGeneration(uint64_t database, uint64_t generation, std::string_view teller) {
  // Most callers bring no news, and should not wait for a commit to learn that.
  if (role() != Role::kRoot || generation <= position().generation) return absl::OkStatus();
  MutexLock lock(commit_mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, this->database());
  const Watermark ours = db->watermark();
  if (database == 0 || database != ours.database || generation <= ours.generation) {
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(CheckGenerationStep(ours.generation, generation));
  if (generation > deposed_by()) {
    deposed_by_ = generation;
    Log(LogLevel::kError, fmt::format("{} (told by {})", Message(CheckLeads()), teller));
    Pulse();
  }
  Marker marker = directory_->marker();
  if (directory_->read_only() || marker.deposed_by == deposed_by()) return absl::OkStatus();
  marker.deposed_by = deposed_by();
  return directory_->Commit(marker);
}

absl::Status Core::CheckPromotable() const {
  const auto refuse = [](const char* reason) { return absl::FailedPreconditionError(reason); };
  if (role() == Role::kProxy) return refuse("a proxy lacks most values; promote a replica");
  if (options_.on_etcd) {
    return refuse("this root is on etcd; to leave etcd, stop all roots and promote a directory");
  }
  if (options().read_only) return refuse("this node was opened only to read");
  QS_RETURN_IF_ERROR(damage());
  return ready() ? absl::OkStatus() : refuse("this replica is incomplete: it never caught up");
}

absl::Status Core::Promote(uint64_t min_generation) {
  MutexLock lock(commit_mu_);
  QS_RETURN_IF_ERROR(CheckPromotable());
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, database());
  // A call that timed out may be sent again.
  if (CheckLeads().ok() && min_generation <= db->lineage()->generation()) return absl::OkStatus();
  absl::Status status = StartGeneration(*db, std::max(min_generation, deposed_by() + 1));
  if (status.ok()) {
    role_ = Role::kRoot;
    Log(LogLevel::kInfo, fmt::format("promoted to the root of generation {} at index {}",
                                     db->lineage()->generation(), db->index()));
  }
  Publish(*db);  // The lineage may have changed even so.
  return status;
}

absl::Status Core::SetAsideBefore(const Database& next, Database& old) {
  if (deposed_by() == 0) {
    if (role() != Role::kReplica) return absl::OkStatus();
    // The old root may be gone for good. But a replica's first duty is to follow.
    const absl::StatusOr<std::string> kept = SetAsideFromLog(old, *next.lineage());
    const std::string line =
        kept.ok() ? *kept
                  : "cannot keep the writes that the new root lacks: " + Message(kept.status());
    if (!line.empty()) Log(LogLevel::kWarning, line);
    return absl::OkStatus();
  }
  const absl::StatusOr<std::string> line = SetAside(old, *next.lineage());
  QS_RETURN_IF_ERROR(Annotate(line.status(), "cannot set aside the deposed root's writes"));
  if (!line->empty()) Log(LogLevel::kWarning, *line);
  return absl::OkStatus();
}

void Core::NoteRejoined(uint64_t generation) {
  if (deposed_by() == 0 || generation < deposed_by()) return;
  deposed_by_ = 0;
  Marker marker = directory_->marker();
  if (directory_->read_only() || std::exchange(marker.deposed_by, 0) == 0) return;
  directory_->Commit(marker).IgnoreError();  // The next opening comes here again.
}

}  // namespace qs::internal
