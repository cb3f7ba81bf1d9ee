#include "lib/ext/archive/current_tracker.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Whether a segment or a snapshot that is not ahead of the node is of the node's history.
absl::StatusOr<bool> IsOurs(const ObjectId& id, std::string_view contents, const Lineage& lineage,
                            Database& database) {
  if (id.kind == ObjectKind::kLog) {
    std::string_view last;
    for (ByteReader reader(contents); !reader.empty();) last = reader.Bytes();
    QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(last));
    return entry.epoch == lineage.EpochAt(entry.index);
  }
  QS_ASSIGN_OR_RETURN(const SnapshotIndex snapshot, SnapshotIndex::Decode(contents));
  if (const Head head = database.head(); head.index == id.index) return head.hash == snapshot.hash;
  bool follows = false;
  const auto check = [&](std::string_view entry) -> absl::StatusOr<bool> {
    follows = Follows(entry, snapshot.hash);
    return false;
  };
  QS_RETURN_IF_ERROR(database.ReadLog(id.index + 1, id.index + 1, check));
  return follows;
}

// Whether the last CURRENT seen still applies after it has been deleted. An operator may delete it
// to give the archive to another history, so it lapses if it conflicts with ours. But it stays if
// it is of a later generation, since a deposed root must not take the archive over.
bool StillBindsAfterDeletion(const Manifest& known, const LogPosition& ours) {
  return CompareHistories({known.lineage, known.index}, ours, /*parent_is_root=*/false).ok() ||
         (known.lineage.database == ours.lineage.database &&
          known.lineage.generation() > ours.lineage.generation());
}

}  // namespace

absl::StatusOr<std::optional<Bucket::Object>> CurrentTracker::Fetch(const RetryPolicy& retry) {
  absl::StatusOr<Bucket::Object> stored = bucket_.Get(kCurrent, std::nullopt, retry);
  // Reads it again, since the damage may have happened in transit.
  if (stored.ok() && !CheckObject(kCurrent, stored->bytes).ok()) {
    stored = bucket_.Get(kCurrent, std::nullopt, retry);
  }
  if (absl::IsNotFound(stored.status())) return std::nullopt;
  QS_RETURN_IF_ERROR(stored.status());
  return *std::move(stored);
}

absl::StatusOr<CurrentTracker::Basis> CurrentTracker::BasisFor(
    const std::optional<Bucket::Object>& stored, const LogPosition& ours, Database& database,
    const RetryPolicy& retry) {
  absl::Status damage = absl::DataLossError("CURRENT has been deleted");
  if (stored) {
    const absl::StatusOr<Manifest> found = Manifest::Unseal(stored->bytes);
    damage = found.status();
    if (!absl::IsDataLoss(damage)) QS_RETURN_IF_ERROR(damage);
    if (found.ok()) {
      if (!newest_ || newest_->lineage.database != found->lineage.database ||
          newest_->order() <= found->order()) {
        newest_ = *found;
        return Basis{*found, stored->etag, stored->unchanged_for};
      }
      damage = absl::DataLossError(
          fmt::format("CURRENT has been put back to an older copy, of index {}", found->index));
    }
  } else {
    if (newest_ && !StillBindsAfterDeletion(*newest_, ours)) newest_.reset();
    if (!newest_) return Basis{};
  }
  const absl::Status allowed = CheckSuccession(ours, database, retry);
  if (absl::IsCancelled(allowed)) return allowed;
  QS_RETURN_IF_ERROR(Annotate(allowed, Message(damage) + ", and this node cannot replace it"));
  return Basis{.manifest = newest_.value_or(Manifest()),
               .etag = stored ? stored->etag : "",
               .damage = damage};
}

// Checks the other objects before this node replaces a lost CURRENT, which may have been newer than
// any that this node has seen.
absl::Status CurrentTracker::CheckSuccession(const LogPosition& ours, Database& database,
                                             const RetryPolicy& retry) {
  const auto refuse = [](const std::string& reason) {
    return absl::FailedPreconditionError(
        reason + "; to begin the archive anew all the same, delete CURRENT and restart this node");
  };
  const auto rank = [](const ObjectId& id) {
    return std::tuple(id.generation, id.index, id.kind == ObjectKind::kLog);
  };
  QS_ASSIGN_OR_RETURN(const std::vector<ObjectId> ids, ListSegmentsAndSnapshots(bucket_, retry));
  if (ids.empty()) return absl::OkStatus();
  const auto last = std::ranges::max_element(ids, {}, rank);
  if (rank(*last) > std::tuple(ours.lineage.generation(), ours.index, true)) {
    return refuse(fmt::format("the archive reaches index {} of generation {}, beyond this node",
                              last->index, last->generation));
  }
  if (newest_) return absl::OkStatus();  // The caller judges its lineage.
  const absl::StatusOr<std::string> contents = ReadObject(bucket_, *last, retry);
  if (!IsLost(contents.status())) QS_RETURN_IF_ERROR(contents.status());
  if (contents.ok() && IsOurs(*last, *contents, ours.lineage, database).value_or(false)) {
    return absl::OkStatus();
  }
  return refuse("nothing shows that the archive holds this node's history");
}

}  // namespace qs::internal
