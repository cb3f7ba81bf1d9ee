#include "lib/ext/archive/later_log.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Adds the segment if its newer entries follow the manifest's last by hash.
absl::Status Continue(const ObjectId& id, std::string_view segment, Manifest& manifest) {
  Lineage lineage = manifest.lineage;
  uint64_t hash = manifest.hash;
  for (ByteReader reader(segment); !reader.empty();) {
    const std::string_view encoded = reader.Bytes();
    QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
    if (entry.index <= manifest.index) continue;
    if (!Follows(encoded, hash)) return absl::OkStatus();
    hash = entry.hash;
    if (entry.epoch == lineage.EpochAt(entry.index)) continue;
    // A root that has restarted since begins an epoch, but never before one that is known.
    if (!lineage.epochs.empty() && lineage.epochs.back().first > entry.index) {
      return absl::OkStatus();
    }
    lineage.epochs.push_back({entry.epoch, entry.index, id.generation});
  }
  manifest.lineage = std::move(lineage);
  manifest.index = id.index;
  manifest.hash = hash;
  manifest.log.push_back(id);
  return absl::OkStatus();
}

// Extends the manifest with the segments in the bucket that continue it. Returns the newest object
// that it still does not reach, if there is one.
absl::StatusOr<std::optional<ObjectId>> AddLaterLog(ArchiveSource& source, Manifest& manifest,
                                                    const CancellationToken& cancellation) {
  const uint64_t generation = manifest.lineage.generation();
  const auto is_later = [&](const ObjectId& id) {
    return id.position() > std::pair(generation, manifest.index);
  };
  QS_ASSIGN_OR_RETURN(std::vector<ObjectId> ids,
                      ListSegmentsAndSnapshots(*source.bucket(), {cancellation, 8}));
  std::ranges::sort(ids, {}, &ObjectId::position);
  for (const ObjectId& id : ids) {
    if (id.kind != ObjectKind::kLog || id.generation != generation || !is_later(id)) continue;
    const absl::StatusOr<std::string> segment = source.Read(id, cancellation);
    if (IsLost(segment.status())) continue;  // Another publisher's may have the same entries.
    QS_RETURN_IF_ERROR(segment.status());
    QS_RETURN_IF_ERROR(Continue(id, *segment, manifest));
  }
  if (ids.empty() || !is_later(ids.back())) return std::nullopt;
  return ids.back();
}

}  // namespace

absl::StatusOr<ArchiveSource::Current> PollWithLaterLog(ArchiveSource& source,
                                                        std::optional<Index> until,
                                                        const CancellationToken& cancellation) {
  // Polls again before failing, since a running publisher soon adds what it has uploaded to
  // CURRENT.
  constexpr int kMaxPolls = 3;
  QS_ASSIGN_OR_RETURN(ArchiveSource::Current current, source.Poll(nullptr, 0, cancellation));
  if (until && *until <= current.manifest.index) return current;
  for (int polls = 1;; ++polls) {
    QS_ASSIGN_OR_RETURN(const std::optional<ObjectId> beyond,
                        AddLaterLog(source, current.manifest, cancellation));
    if (until || !beyond) return current;
    if (polls == kMaxPolls) {
      return absl::FailedPreconditionError(fmt::format(
          "the archive has index {0} of generation {1}, but CURRENT leads only to index {2} of "
          "generation {3}, as when it was put back; bring back the newest CURRENT, or restore "
          "the older index with --at {2}",
          beyond->index, beyond->generation, current.manifest.index,
          current.manifest.lineage.generation()));
    }
    QS_ASSIGN_OR_RETURN(current, source.Poll(&current, 0, cancellation));
  }
}

}  // namespace qs::internal
