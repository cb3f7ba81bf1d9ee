#include "lib/ext/archive/log_uploader.h"

#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kSegmentsPerPage = 64;
constexpr int kSegmentsPerRound = 16;
// The cost of one more request to a reader, as the bytes that it could download in that time.
constexpr uint64_t kRequestCost = uint64_t{32} << 10;

}  // namespace

absl::Status LogUploader::AddLog(const Database& database, const Lineage& lineage, Index last,
                                 Manifest& manifest) {
  unlisted_segments_.erase(unlisted_segments_.begin(),
                           unlisted_segments_.lower_bound(manifest.index));
  const auto append = [&manifest](const Segment& segment) {
    manifest.index = segment.id.index;
    manifest.hash = segment.hash;
    manifest.log.push_back(segment.id);
    manifest.log_cost += segment.id.size + kRequestCost;
  };
  for (int added = 0; manifest.index < last && added < kSegmentsPerRound; ++added) {
    if (manifest.log.size() >= kSegmentsPerPage) QS_RETURN_IF_ERROR(RotatePage(manifest));
    const Index after = manifest.index;
    if (const auto found = unlisted_segments_.find(after); found != unlisted_segments_.end()) {
      const Segment& segment = found->second;
      if (segment.id.generation == lineage.generation() && segment.id.index <= last &&
          segment.epoch == lineage.EpochAt(segment.id.index)) {
        append(segment);
        continue;
      }
    }
    std::string entries;
    const auto add = [&](std::string_view entry) -> absl::StatusOr<bool> {
      if (!Follows(entry, manifest.hash)) {
        return absl::DataLossError(fmt::format(
            "this node's entry {} does not follow the archive's by hash", manifest.index + 1));
      }
      PutBytes(entries, entry);
      ++manifest.index;
      manifest.hash = ByteReader(entry).Fixed<uint64_t>();
      return entries.size() < kObjectBytes;
    };
    const absl::Status read = database.ReadLog(manifest.index + 1, last, add);
    if (absl::IsOutOfRange(read)) break;  // Trimmed; the next round requests a snapshot.
    QS_RETURN_IF_ERROR(read);
    QS_ASSIGN_OR_RETURN(const ObjectId id, Write(ObjectKind::kLog, manifest, entries));
    append(unlisted_segments_[after] = {id, lineage.EpochAt(id.index), manifest.hash});
  }
  return absl::OkStatus();
}

absl::Status LogUploader::RotatePage(Manifest& manifest) {
  if (std::string page = manifest.Encode(); !last_page_ || last_page_->first != page) {
    QS_ASSIGN_OR_RETURN(const ObjectId id, Write(ObjectKind::kPage, manifest, page));
    last_page_.emplace(std::move(page), id);
  }
  manifest.previous = last_page_->second;
  manifest.continues = true;
  manifest.after = manifest.index;
  manifest.log.clear();
  return absl::OkStatus();
}

absl::StatusOr<ObjectId> LogUploader::Write(ObjectKind kind, const Manifest& at,
                                            std::string_view contents) {
  absl::StatusOr<ObjectId> id = WriteObject(bucket_, {kind, at.lineage.generation(), at.index},
                                            contents, {cancellation_}, runtime_);
  if (id.ok()) bytes_ += id->size;
  return id;
}

void LogUploader::NotePublished() {
  unlisted_segments_.clear();
  last_page_.reset();
}

}  // namespace qs::internal
