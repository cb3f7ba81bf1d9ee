// Uploads a node's log to an archive in segments, and lists them in a manifest.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "lib/ext/archive/bucket.h"
#include "lib/ext/archive/format.h"
#include "lib/storage/database.h"
#include "lib/util/retry_policy.h"

namespace qs::internal {

// What it uploads becomes part of the archive only when the caller writes the manifest as CURRENT.
// Until then it remembers those objects, so that a round which failed need not upload them again.
// Only bytes() is thread-safe.
class LogUploader {
 public:
  // The arguments must outlive this.
  LogUploader(Bucket& bucket, const CancellationToken& cancellation, Runtime& runtime)
      : bucket_(bucket), cancellation_(cancellation), runtime_(runtime) {}

  // Extends the manifest towards index `last`. It stops short after a few segments, so that a long
  // backlog is published in steps, and where the database has trimmed its log.
  absl::Status AddLog(const Database& database, const Lineage& lineage, Index last,
                      Manifest& manifest);
  // Moves the manifest's list of segments to an immutable page, which keeps CURRENT small.
  absl::Status RotatePage(Manifest& manifest);
  // Call it once the manifest has been written as CURRENT.
  void NotePublished();

  // The size of all that it has uploaded.
  uint64_t bytes() const { return bytes_; }

 private:
  struct Segment {
    ObjectId id;
    // Of its last entry.
    uint64_t epoch = 0;
    uint64_t hash = 0;
  };

  absl::StatusOr<ObjectId> Write(ObjectKind kind, const Manifest& at, std::string_view contents);

  Bucket& bucket_;
  const CancellationToken& cancellation_;
  Runtime& runtime_;
  std::atomic<uint64_t> bytes_ = 0;
  std::map<Index, Segment> unlisted_segments_;                 // By the index that each follows.
  std::optional<std::pair<std::string, ObjectId>> last_page_;  // Its contents and its id.
};

}  // namespace qs::internal
