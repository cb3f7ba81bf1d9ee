// A publisher's long jobs, which must not hold up its log: uploading snapshots, checking
// the archive for damage and expiring objects.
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
#include "qs/archive.h"

namespace qs::internal {

// Counts the failures of one activity, and logs when they begin and end. One thread calls Note.
class FailureReporter {
 public:
  FailureReporter(const Core& core, std::string activity)
      : core_(core), activity_(std::move(activity)) {}

  void Note(const absl::Status& status);
  bool failing() const { return last_ != absl::StatusCode::kOk; }
  void Report(NodeStats& stats) const;

 private:
  const Core& core_;
  const std::string activity_;
  std::atomic<absl::StatusCode> last_ = absl::StatusCode::kOk;
  std::atomic<uint64_t> failures_ = 0;
};

struct SnapshotOrder {
  // For an archive that the log cannot continue: empty, too far behind, or of a history that a
  // promote has cut off. Otherwise the snapshot only shortens the way through the log.
  bool base = false;
  uint64_t generation = 0;
  uint64_t log_cost = 0;  // The manifest's, at the time.
};

struct UploadedSnapshot {
  SnapshotOrder order;
  ObjectId id = {};
  uint64_t epoch = 0;
  uint64_t hash = 0;
  uint64_t bytes = 0;
};

// Thread-safe.
class SnapshotUploader {
 public:
  // `on_news` is called when a snapshot has been uploaded or damage has been found.
  SnapshotUploader(Core& core, std::shared_ptr<Bucket> bucket, const ArchiveOptions& options,
                   std::function<void()> on_news);

  // Does nothing once it has succeeded. Not at the same time as Stop.
  absl::Status Start();
  void Stop();
  void Report(NodeStats& stats) const;

  // Does nothing while a snapshot is under way or waits in uploaded().
  void Order(const SnapshotOrder& order);
  std::optional<UploadedSnapshot> uploaded() const;
  void DropUploaded();
  // Whether there is one, once the order in progress has ended.
  bool AwaitUploaded(Deadline deadline) const;

  // The newest CURRENT, or nothing unless the archive accepts this node as its publisher. Only then
  // are objects checked and expired.
  void SetPublished(std::optional<Manifest> manifest);
  // What a check has found since the last call.
  std::optional<Damage> TakeDamage();

 private:
  void Run();
  // Each does one job, and returns the pause before the next of its kind.
  absl::Duration Fulfil(const SnapshotOrder& order, const RetryPolicy& retry);
  absl::Duration Audit(const Manifest& manifest, const RetryPolicy& retry);
  absl::Duration Expire(const RetryPolicy& retry);
  absl::StatusOr<UploadedSnapshot> Upload(const SnapshotOrder& order, const RetryPolicy& retry);

  Core& core_;
  const std::shared_ptr<Bucket> bucket_;
  const ArchiveOptions options_;
  const std::function<void()> on_news_;
  CancellationToken cancellation_;
  FailureReporter upload_trouble_;
  FailureReporter audit_trouble_;
  FailureReporter expiry_trouble_;
  Auditor auditor_;  // Only the thread touches it.
  std::atomic<uint64_t> bytes_ = 0;
  std::atomic<uint64_t> snapshots_ = 0;
  std::atomic<uint64_t> expired_ = 0;

  mutable Mutex mu_;
  mutable CondVar changed_;
  std::optional<Manifest> published_ ABSL_GUARDED_BY(mu_);
  std::optional<Damage> damage_ ABSL_GUARDED_BY(mu_);
  std::optional<SnapshotOrder> order_ ABSL_GUARDED_BY(mu_);
  std::optional<UploadedSnapshot> uploaded_ ABSL_GUARDED_BY(mu_);
  std::thread thread_;
};

}  // namespace qs::internal
