// A publisher's slow work, on a thread of its own so that it does not delay the log: uploading
// snapshots, checking the archive for damage, and expiring objects.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "lib/db/core.h"
#include "lib/ext/archive/audit.h"
#include "lib/ext/archive/failure_reporter.h"
#include "qs/archive.h"

namespace qs::internal {

struct UploadRequest {
  // For an archive that the log cannot continue: empty, too far behind, or of a history that a
  // promote has cut off. Otherwise the snapshot only shortens the way through the log.
  bool base = false;
  uint64_t generation = 0;
  uint64_t log_cost = 0;  // Manifest::log_cost when it was requested.
};

struct UploadedSnapshot {
  UploadRequest request;
  ObjectId id = {};
  uint64_t epoch = 0;
  uint64_t hash = 0;
  uint64_t bytes = 0;
};

// Thread-safe.
class SnapshotUploader {
 public:
  // `wake_archiver` is called when a snapshot has been uploaded or damage has been found.
  SnapshotUploader(Core& core, std::shared_ptr<Bucket> bucket, const ArchiveOptions& options,
                   std::function<void()> wake_archiver);

  // Does nothing once it has succeeded. Not at the same time as Stop.
  absl::Status Start();
  void Stop();
  void Report(NodeStats& stats) const;

  // Does nothing while a snapshot is under way or waits in uploaded().
  void RequestUpload(const UploadRequest& request);
  std::optional<UploadedSnapshot> uploaded() const;
  void DropUploaded();
  // Waits for the upload in progress to end, and returns whether uploaded() has a snapshot.
  bool AwaitUploaded(Deadline deadline) const;

  // Passes on the newest CURRENT, or nothing if the archive does not accept this node as its
  // publisher. Objects are checked and expired only while there is one.
  void SetPublished(std::optional<Manifest> manifest);
  // What a check has found since the last call.
  std::optional<Damage> TakeDamage();

 private:
  void Run();
  // Each runs once, and returns the pause before its next run.
  absl::Duration RunUpload(const UploadRequest& request, const RetryPolicy& retry);
  absl::Duration RunAudit(const Manifest& manifest, const RetryPolicy& retry);
  absl::Duration RunExpiry(const RetryPolicy& retry);
  absl::StatusOr<UploadedSnapshot> Upload(const UploadRequest& request, const RetryPolicy& retry);

  Core& core_;
  const std::shared_ptr<Bucket> bucket_;
  const ArchiveOptions options_;
  const std::function<void()> wake_archiver_;
  CancellationToken cancellation_;
  FailureReporter upload_failures_;
  FailureReporter audit_failures_;
  FailureReporter expiry_failures_;
  Auditor auditor_;  // Only the thread touches it.
  std::atomic<uint64_t> bytes_ = 0;
  std::atomic<uint64_t> snapshots_ = 0;
  std::atomic<uint64_t> expired_ = 0;

  mutable Mutex mu_;
  mutable CondVar changed_;
  std::optional<Manifest> published_ ABSL_GUARDED_BY(mu_);
  std::optional<Damage> damage_ ABSL_GUARDED_BY(mu_);
  std::optional<UploadRequest> request_ ABSL_GUARDED_BY(mu_);
  std::optional<UploadedSnapshot> uploaded_ ABSL_GUARDED_BY(mu_);
  std::thread thread_;
};

}  // namespace qs::internal
