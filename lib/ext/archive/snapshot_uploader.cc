#include "lib/ext/archive/snapshot_uploader.h"

#include <algorithm>
#include <utility>

#include "lib/ext/archive/retention.h"
#include "lib/ext/archive/thread.h"
#include "lib/replication/snapshot.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

void FailureReporter::Note(const absl::Status& status) {
  if (absl::IsCancelled(status)) return;
  failures_ += status.ok() ? 0 : 1;
  // Not by the message, which may name an object and so differ each time.
  if (last_.exchange(status.code()) == status.code()) return;
  core_.Log(status.ok() ? LogLevel::kInfo : LogLevel::kWarning,
            status.ok() ? activity_ + " works again" : Message(Annotate(status, activity_)));
}

void FailureReporter::Report(NodeStats& stats) const {
  stats.archive_failures += failures_;
  if (failing()) stats.archive_failing = 1;
}

SnapshotUploader::SnapshotUploader(Core& core, std::shared_ptr<Bucket> bucket,
                                   const ArchiveOptions& options, std::function<void()> on_news)
    : core_(core),
      bucket_(std::move(bucket)),
      options_(options),
      on_news_(std::move(on_news)),
      upload_trouble_(core, "uploading a snapshot to " + options.url),
      audit_trouble_(core, "checking " + options.url),
      expiry_trouble_(core, "expiring objects in " + options.url),
      auditor_(*bucket_) {}

absl::Status SnapshotUploader::Start() {
  if (thread_.joinable()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(thread_, StartArchiveThread("qs-upkeep", [this] { Run(); }));
  return absl::OkStatus();
}

void SnapshotUploader::Stop() {
  cancellation_.Now();
  SetPublished(std::nullopt);  // Wakes the thread.
  if (thread_.joinable()) thread_.join();
}

void SnapshotUploader::Report(NodeStats& stats) const {
  stats.archive_bytes += bytes_;
  stats.archive_snapshots = snapshots_;
  stats.archive_expired_objects = expired_;
  upload_trouble_.Report(stats);
  audit_trouble_.Report(stats);
  expiry_trouble_.Report(stats);
}

void SnapshotUploader::Order(const SnapshotOrder& order) {
  MutexLock lock(mu_);
  if (!order_ && !uploaded_) order_ = order;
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
  while (order_ && changed_.Wait(mu_, deadline)) {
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
  // The many requests of one job must all succeed, so each is tried for longer.
  const RetryPolicy retry{cancellation_, 8};
  Deadline upload_at = Deadline::Now();
  Deadline audit_at = Deadline::Now();
  Deadline expire_at = Deadline::Now();
  while (true) {
    std::optional<SnapshotOrder> order;
    std::optional<Manifest> published;
    {
      MutexLock lock(mu_);
      const Deadline chore_at = published_ ? std::min(audit_at, expire_at) : Deadline::Never();
      const Deadline due = order_ ? std::min(upload_at, chore_at) : chore_at;
      if (cancellation_.reached()) return;
      if (!due.passed()) {
        changed_.Wait(mu_, due);
        continue;
      }
      if (upload_at <= chore_at) order = order_;
      published = published_;
    }
    if (order) {
      upload_at = Deadline::After(Fulfil(*order, retry));
    } else if (published && audit_at <= expire_at) {
      audit_at = Deadline::After(Audit(*published, retry));
    } else {
      expire_at = Deadline::After(Expire(retry));
    }
  }
}

absl::Duration SnapshotUploader::Fulfil(const SnapshotOrder& order, const RetryPolicy& retry) {
  const Deadline start = Deadline::Now();
  const absl::StatusOr<UploadedSnapshot> snapshot = Upload(order, retry);
  upload_trouble_.Note(snapshot.status());
  {
    MutexLock lock(mu_);
    order_.reset();
    if (snapshot.ok()) uploaded_ = *snapshot;
    changed_.NotifyAll();
  }
  // A fault that takes long to reach must not keep the disk and the network busy.
  if (!snapshot.ok()) return start.elapsed();
  on_news_();
  return absl::ZeroDuration();
}

absl::Duration SnapshotUploader::Audit(const Manifest& manifest, const RetryPolicy& retry) {
  constexpr int kRoundsPerAudit = 60;
  const absl::StatusOr<std::optional<Damage>> damage = auditor_.Check(manifest, retry);
  audit_trouble_.Note(damage.status());
  if (damage.ok() && *damage) {
    {
      MutexLock lock(mu_);
      damage_ = *damage;
    }
    on_news_();
  }
  return std::min({kRoundsPerAudit * options_.interval, options_.retention / 4,
                   damage.ok() ? absl::InfiniteDuration() : absl::Minutes(1)});
}

absl::Duration SnapshotUploader::Expire(const RetryPolicy& retry) {
  const absl::StatusOr<uint64_t> deleted = ExpireObjects(*bucket_, options_.retention, retry);
  expiry_trouble_.Note(deleted.status());
  expired_ += deleted.value_or(0);
  return std::min(options_.retention / 4, deleted.ok() ? absl::Hours(1) : absl::Minutes(1));
}

absl::StatusOr<UploadedSnapshot> SnapshotUploader::Upload(const SnapshotOrder& order,
                                                          const RetryPolicy& retry) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  QS_ASSIGN_OR_RETURN(View view, View::Of(database));
  v1::SnapshotBegin head;
  QS_ASSIGN_OR_RETURN(const std::unique_ptr<SnapshotReader> reader,
                      SnapshotReader::Open(std::move(view), core_.runtime().Wall(), {}, head));
  const std::shared_ptr<const Lineage> lineage = database->lineage();
  UploadedSnapshot snapshot{order, {}, lineage->EpochAt(head.index()), head.hash()};
  const auto write = [&](ObjectKind kind, std::string_view contents) -> absl::StatusOr<ObjectId> {
    QS_ASSIGN_OR_RETURN(
        const ObjectId id,
        WriteObject(*bucket_, {kind, lineage->generation(), head.index()}, contents, retry));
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
