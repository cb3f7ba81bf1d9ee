#include "lib/ext/archive/snapshot_uploader.h"

#include <algorithm>
#include <utility>

#include "lib/ext/archive/retention.h"
#include "lib/ext/archive/thread.h"
#include "lib/replication/snapshot.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

SnapshotUploader::SnapshotUploader(Core& core, std::shared_ptr<Bucket> bucket,
                                   const ArchiveOptions& options,
                                   std::function<void()> wake_archiver)
    : core_(core),
      bucket_(std::move(bucket)),
      options_(options),
      wake_archiver_(std::move(wake_archiver)),
      upload_failures_(core, "uploading a snapshot to " + options.url),
      audit_failures_(core, "checking " + options.url),
      expiry_failures_(core, "expiring objects in " + options.url),
      auditor_(*bucket_, core.runtime()) {}

absl::Status SnapshotUploader::Start() {
  if (thread_.joinable()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(thread_, StartArchiveThread("qs-uploader", [this] { Run(); }));
  return absl::OkStatus();
}

void SnapshotUploader::Stop() {
  cancellation_.Cancel();
  SetPublished(std::nullopt);  // Wakes the thread.
  if (thread_.joinable()) thread_.join();
}

void SnapshotUploader::Report(NodeStats& stats) const {
  stats.archive_bytes += bytes_;
  stats.archive_snapshots = snapshots_;
  stats.archive_expired_objects = expired_;
  upload_failures_.Report(stats);
  audit_failures_.Report(stats);
  expiry_failures_.Report(stats);
}

void SnapshotUploader::RequestUpload(const UploadRequest& request) {
  MutexLock lock(mu_);
  if (!request_ && !uploaded_) request_ = request;
  changed_.NotifyAll();
}

std::optional<UploadedSnapshot> SnapshotUploader::uploaded() const {
  MutexLock lock(mu_);
  return uploaded_;
}

void SnapshotUploader::DropUploaded() {
  MutexLock lock(mu_);
  uploaded_.reset();
}

bool SnapshotUploader::AwaitUploaded(Deadline deadline) const {
  MutexLock lock(mu_);
  while (request_ && changed_.Wait(mu_, deadline)) {
  }
  return uploaded_.has_value();
}

void SnapshotUploader::SetPublished(std::optional<Manifest> manifest) {
  MutexLock lock(mu_);
  published_ = std::move(manifest);
  changed_.NotifyAll();
}

std::optional<Damage> SnapshotUploader::TakeDamage() {
  MutexLock lock(mu_);
  return std::exchange(damage_, std::nullopt);
}

void SnapshotUploader::Run() {
  // One failed request wastes a whole upload or check, so each gets more attempts than usual.
  const RetryPolicy retry{cancellation_, 8};
  Deadline upload_at = Deadline::Now();
  Deadline audit_at = Deadline::Now();
  Deadline expire_at = Deadline::Now();
  while (true) {
    std::optional<UploadRequest> request;
    std::optional<Manifest> published;
    {
      MutexLock lock(mu_);
      const Deadline maintenance_at =
          published_ ? std::min(audit_at, expire_at) : Deadline::Never();
      const Deadline due = request_ ? std::min(upload_at, maintenance_at) : maintenance_at;
      if (cancellation_.reached()) return;
      if (!due.passed()) {
        changed_.Wait(mu_, due);
        continue;
      }
      if (upload_at <= maintenance_at) request = request_;
      published = published_;
    }
    if (request) {
      upload_at = Deadline::After(RunUpload(*request, retry));
    } else if (published && audit_at <= expire_at) {
      audit_at = Deadline::After(RunAudit(*published, retry));
    } else {
      expire_at = Deadline::After(RunExpiry(retry));
    }
  }
}

absl::Duration SnapshotUploader::RunUpload(const UploadRequest& request, const RetryPolicy& retry) {
  const Deadline start = Deadline::Now();
  const absl::StatusOr<UploadedSnapshot> snapshot = Upload(request, retry);
  upload_failures_.Note(snapshot.status());
  {
    MutexLock lock(mu_);
    request_.reset();
    if (snapshot.ok()) uploaded_ = *snapshot;
    changed_.NotifyAll();
  }
  // Pauses for as long as the failed upload took, so that it does not keep disk and network busy.
  if (!snapshot.ok()) return start.elapsed();
  wake_archiver_();
  return absl::ZeroDuration();
}

absl::Duration SnapshotUploader::RunAudit(const Manifest& manifest, const RetryPolicy& retry) {
  constexpr int kRoundsPerAudit = 60;
  const absl::StatusOr<std::optional<Damage>> damage = auditor_.Check(manifest, retry);
  audit_failures_.Note(damage.status());
  if (damage.ok() && *damage) {
    {
      MutexLock lock(mu_);
      damage_ = *damage;
    }
    wake_archiver_();
  }
  return std::min({kRoundsPerAudit * options_.interval, options_.retention / 4,
                   damage.ok() ? absl::InfiniteDuration() : absl::Minutes(1)});
}

absl::Duration SnapshotUploader::RunExpiry(const RetryPolicy& retry) {
  const absl::StatusOr<uint64_t> deleted =
      ExpireObjects(*bucket_, options_.retention, retry, core_.runtime());
  expiry_failures_.Note(deleted.status());
  expired_ += deleted.value_or(0);
  return std::min(options_.retention / 4, deleted.ok() ? absl::Hours(1) : absl::Minutes(1));
}

absl::StatusOr<UploadedSnapshot> SnapshotUploader::Upload(const UploadRequest& request,
                                                          const RetryPolicy& retry) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  QS_ASSIGN_OR_RETURN(View view, View::Of(database));
  v1::SnapshotBegin head;
  QS_ASSIGN_OR_RETURN(const std::unique_ptr<SnapshotReader> reader,
                      SnapshotReader::Open(std::move(view), core_.runtime().Wall(), {}, head));
  const std::shared_ptr<const Lineage> lineage = database->lineage();
  UploadedSnapshot snapshot{request, {}, lineage->EpochAt(head.index()), head.hash()};
  const auto write = [&](ObjectKind kind, std::string_view contents) -> absl::StatusOr<ObjectId> {
    QS_ASSIGN_OR_RETURN(const ObjectId id,
                        WriteObject(*bucket_, {kind, lineage->generation(), head.index()}, contents,
                                    retry, core_.runtime()));
    snapshot.bytes += id.size;
    bytes_ += id.size;
    return id;
  };

  SnapshotIndex index{head.hash(), head.keys(), 0, {}};
  while (true) {
    QS_ASSIGN_OR_RETURN(const std::string_view records, reader->Next(kObjectBytes));
    if (records.empty()) break;
    QS_ASSIGN_OR_RETURN(const SplitRecords split, SplitValues(records));
    SnapshotIndex::Part& part = index.parts.emplace_back();
    QS_ASSIGN_OR_RETURN(part.keys, write(ObjectKind::kKeys, split.keys));
    QS_ASSIGN_OR_RETURN(part.values, write(ObjectKind::kValues, split.values));
  }
  index.digest = reader->digest();
  QS_ASSIGN_OR_RETURN(snapshot.id, write(ObjectKind::kSnapshot, index.Encode()));
  ++snapshots_;
  return snapshot;
}

}  // namespace qs::internal
