#include "lib/ext/archive/archiver.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "lib/db/succession.h"
#include "lib/ext/archive/current_tracker.h"
#include "lib/ext/archive/log_uploader.h"
#include "lib/ext/archive/snapshot_uploader.h"
#include "lib/ext/archive/thread.h"
#include "lib/util/backoff.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr uint64_t kMinLogCostForSnapshot = uint64_t{4} << 20;
constexpr absl::Duration kMaxBackoff = absl::Seconds(10);
constexpr absl::Duration kPauseWhileClosing = absl::Milliseconds(200);
constexpr absl::Duration kPauseWithoutThread = absl::Milliseconds(250);

// What the node holds at the start of a round.
struct LocalState {
  std::shared_ptr<Database> database;
  absl::Time fresh_at;
  Index index = 0;
  std::shared_ptr<const Lineage> lineage;
};

// Publishes in rounds. Each reads CURRENT from the bucket and ends with a compare-and-swap on it,
// so other publishers, lost replies and restarts need no handling of their own.
class Archiver final : public Component {
 public:
  Archiver(Core& core, std::shared_ptr<Bucket> bucket, ArchiveOptions options)
      : core_(core),
        bucket_(std::move(bucket)),
        options_(std::move(options)),
        publish_failures_(core, "publishing to " + options_.url),
        damage_failures_(core, "restoring from " + options_.url),
        log_uploader_(*bucket_, cancellation_, core.runtime()),
        current_(*bucket_),
        snapshot_uploader_(core, bucket_, options_, [this] {
          MutexLock lock(mu_);
          woken_ = true;
          changed_.NotifyAll();
        }) {}

  void Start() override {
    absl::StatusOr<std::thread> thread = StartArchiveThread("qs-archiver", [this] { Run(); });
    if (thread.ok()) {
      thread_ = *std::move(thread);
      return;
    }
    publish_failures_.Note(thread.status());
    core_.runtime().RunAt(Deadline::After(kPauseWithoutThread),
                          starting_.Wrap([this] { Start(); }));
  }

  void Stop() override {
    starting_.Close();
    if (!thread_.joinable() && !publish_failures_.failing()) return;  // It was never started.
    // Waits for a commit that began before the core closed.
    core_.db().AwaitCommit();
    {
      MutexLock lock(mu_);
      close_by_ = Deadline::After(options_.close_timeout);
      cancellation_.At(*close_by_);
      changed_.NotifyAll();
    }
    if (thread_.joinable()) thread_.join();
    snapshot_uploader_.Stop();
    if (core_.ready() && archived_ < core_.index()) {
      core_.Log(LogLevel::kError,
                fmt::format("closing at index {}, which the archive may lack", core_.index()));
    }
  }

  void Report(NodeStats& stats) override {
    stats.archive_index = archived_;
    stats.archive_lag_entries =
        stats.position.index - std::min(stats.archive_index, stats.position.index);
    stats.archive_bytes = log_uploader_.bytes();
    publish_failures_.Report(stats);
    damage_failures_.Report(stats);
    snapshot_uploader_.Report(stats);
  }

 private:
  enum class Outcome : uint8_t { kDone, kMore, kNeedsBase, kNothingYet };

  void Run() {
    const std::shared_ptr<LogHolds::Hold> hold = core_.log_holds().NewHold();
    Backoff backoff(std::min(options_.interval, kMaxBackoff), kMaxBackoff);
    for (std::optional<Deadline> close_by; !cancellation_.reached();) {
      const Deadline start = Deadline::Now();
      hold->Renew(archived_);
      const absl::StatusOr<Outcome> outcome = PublishRetryingConflicts();
      publish_failures_.Note(outcome.status());
      const auto is = [&outcome](Outcome one) { return outcome.ok() && *outcome == one; };
      const bool accepted = is(Outcome::kDone) || is(Outcome::kMore);
      snapshot_uploader_.SetPublished(accepted && !close_by ? current_.newest() : std::nullopt);
      if (outcome.ok()) backoff.Reset();
      const absl::Duration retry_after = outcome.ok() ? absl::ZeroDuration() : backoff.Next();
      if (is(Outcome::kMore)) continue;
      if (close_by) {
        if (is(Outcome::kNeedsBase) && snapshot_uploader_.AwaitUploaded(*close_by)) continue;
        const bool transient =
            absl::IsUnavailable(outcome.status()) || absl::IsAborted(outcome.status());
        if (transient && archived_ < core_.index() &&
            cancellation_.SleepUntil(Deadline::After(kPauseWhileClosing))) {
          continue;
        }
        return;
      }
      // A round that fails after uploading much is not repeated at once.
      const absl::Duration took = start.elapsed();
      const Deadline next = Deadline::After(
          std::max({options_.interval - took, retry_after, outcome.ok() ? -took : took}));
      MutexLock lock(mu_);
      while (!close_by_ && !std::exchange(woken_, false) && changed_.Wait(mu_, next)) {
      }
      close_by = close_by_;
    }
  }

  absl::StatusOr<Outcome> PublishRetryingConflicts() {
    constexpr int kMaxConflicts = 8;
    for (int conflicts = 1;; ++conflicts) {
      absl::StatusOr<Outcome> outcome = Publish();
      if (!absl::IsAborted(outcome.status()) || conflicts == kMaxConflicts ||
          !cancellation_.SleepUntil(Deadline::After(absl::Milliseconds(10 * conflicts)))) {
        return outcome;
      }
    }
  }

  absl::StatusOr<Outcome> Publish() {
    if (!core_.ready()) return Outcome::kNothingYet;
    QS_RETURN_IF_ERROR(snapshot_uploader_.Start());
    QS_ASSIGN_OR_RETURN(const std::optional<Bucket::Object> stored,
                        current_.Fetch({cancellation_}));
    QS_ASSIGN_OR_RETURN(const LocalState ours, CaptureState());
    QS_ASSIGN_OR_RETURN(
        const CurrentTracker::Basis basis,
        current_.BasisFor(stored, {*ours.lineage, ours.index}, *ours.database, {cancellation_}));
    const Manifest& old = basis.manifest;
    NoteDamage(basis.damage, old);
    // A later generation in CURRENT shows that this node's root has been replaced.
    QS_RETURN_IF_ERROR(
        NoteGeneration(core_, old.lineage.database, old.lineage.generation(), "its archive"));
    // CURRENT's fresh_at may come from another publisher's clock. This is an upper bound on it by
    // our clock, worked out from how long ago the bucket says that CURRENT was written.
    const absl::Time fresh_by = core_.runtime().Wall() - basis.unchanged_for - old.AgeWhenWritten();
    const absl::StatusOr<SyncAction> action =
        CompareHistories({old.lineage, old.index}, {*ours.lineage, ours.index}, core_.sole_root());
    QS_RETURN_IF_ERROR(Annotate(action.status(), "the archive refuses this node as its upstream"));
    const bool diverged = *action == SyncAction::kResync;
    archived_ = diverged ? 0 : old.index;
    if (!diverged && ours.index < old.index) return Outcome::kDone;

    Manifest next = old;
    QS_ASSIGN_OR_RETURN(const bool has_base, AddSnapshot(ours, diverged, next));
    if (!has_base) return Outcome::kNeedsBase;
    next.lineage = *ours.lineage;
    QS_RETURN_IF_ERROR(log_uploader_.AddLog(*ours.database, *ours.lineage, ours.index, next));

    // An idle database is published too, or readers could not tell it from a dead one.
    next.written_at = core_.runtime().Wall();
    // `fresh_by` only ever lowers the time. The bucket's clock is coarse, so adopting it outright
    // would make the data look a little fresher in every round.
    next.fresh_at = std::min(next.fresh_at, fresh_by);
    if (next.index >= ours.index) next.fresh_at = std::max(next.fresh_at, ours.fresh_at);
    const bool changed = !basis.damage.ok() || next.index != old.index ||
                         next.snapshot.nonce != old.snapshot.nonce ||
                         next.lineage.generation() != old.lineage.generation();
    if (changed || next.fresh_at < old.fresh_at - options_.interval / 2 ||
        (next.fresh_at > old.fresh_at + options_.interval / 2 && heartbeat_at_.passed())) {
      // Using the time keeps the sequence above that of any later CURRENT that the bucket has lost,
      // but that a cache may still hold.
      const uint64_t micros = std::max<int64_t>(absl::ToUnixMicros(next.written_at), 0);
      next.sequence = std::max(next.sequence + 1, micros);
      QS_RETURN_IF_ERROR(bucket_->Put(kCurrent, next.Seal(), basis.etag, {cancellation_}));
      current_.NoteWritten(next);
      // Whatever destroyed CURRENT may have destroyed more, so the old snapshot is no longer
      // trusted.
      if (!basis.damage.ok() && old.sequence > 0)
        damage_ = {basis.damage, old.snapshot, old.snapshot};
      NoteDamage(absl::OkStatus(), next);
      archived_ = next.index;
      log_uploader_.NotePublished();
      if (!changed && stored && !stored->version.empty()) DeleteReplaced(*stored);
    }
    return next.index < ours.index ? Outcome::kMore : Outcome::kDone;
  }

  // A versioned bucket would keep a CURRENT for every idle round, and throttles an object that has
  // millions. One that differs from its successor only in its times is of no use to anyone.
  void DeleteReplaced(const Bucket::Object& replaced) {
    constexpr int kRoundsPerKeptHeartbeat = 60;
    const absl::Status status = bucket_->DeleteVersion(kCurrent, replaced, {cancellation_});
    if (absl::IsUnavailable(status) || absl::IsCancelled(status)) return;
    const absl::Duration pause =
        status.ok() ? absl::ZeroDuration() : kRoundsPerKeptHeartbeat * options_.interval;
    heartbeat_at_ = Deadline::After(pause);
    if (std::exchange(cannot_delete_versions_, !status.ok()) || status.ok()) return;
    core_.Log(
        LogLevel::kWarning,
        fmt::format("cannot delete old versions of CURRENT in {}, so while idle it is written "
                    "only every {}, and its followers look up to that old: {}",
                    options_.url, absl::FormatDuration(pause), Message(status)));
  }

  // Keeps reporting damage until CURRENT is intact and has a snapshot from which a restore does not
  // need the damaged object.
  void NoteDamage(const absl::Status& of_current, const Manifest& manifest) {
    if (std::optional<Damage> found = snapshot_uploader_.TakeDamage();
        found && found->Affects(manifest.snapshot)) {
      damage_ = std::move(found);
    }
    if (damage_ && (manifest.sequence == 0 || !damage_->Affects(manifest.snapshot)))
      damage_.reset();
    const absl::Status& cause = of_current.ok() && damage_ ? damage_->status : of_current;
    damage_failures_.Note(Annotate(cause, "writing a new snapshot because of damage"));
  }

  // The order of the reads matters, since commits go on meanwhile. The age is read before the
  // index, so the index includes every write that the age vouches for. The lineage is read last, so
  // it covers the index.
  absl::StatusOr<LocalState> CaptureState() const {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
    const absl::Time now = core_.runtime().Wall();
    LocalState ours{database, now - core_.freshness().age(), database->index(),
                    database->lineage()};
    if (core_.db().Current().value_or(nullptr) == database) return ours;
    return absl::AbortedError("this node has resynced");
  }

  // Requests a snapshot if one is needed, and adds one that has been uploaded to the manifest.
  // Returns whether the node's log can continue the manifest.
  absl::StatusOr<bool> AddSnapshot(const LocalState& ours, bool diverged, Manifest& manifest) {
    const uint64_t generation = ours.lineage->generation();
    const bool broken = diverged || manifest.index < ours.database->watermarks().log_trimmed;
    // The uploader keeps the snapshot until CURRENT shows it to be useless, since this round may
    // fail.
    std::optional<UploadedSnapshot> snapshot = snapshot_uploader_.uploaded();
    if (snapshot) {
      const Index beyond =
          broken || snapshot->request.base ? manifest.index : manifest.snapshot.index;
      const bool repairs = damage_ && !broken && !damage_->Affects(snapshot->id) &&
                           snapshot->id.index >= manifest.snapshot.index;
      if (snapshot->request.generation != generation ||
          snapshot->epoch != ours.lineage->EpochAt(snapshot->id.index) ||
          (!diverged && !repairs && snapshot->id.index <= beyond)) {
        snapshot_uploader_.DropUploaded();
        snapshot.reset();
      }
    }
    if (!snapshot) {
      // An optional snapshot waits until CURRENT has this generation, because expiry assumes that a
      // snapshot supersedes every object of an earlier one.
      if (broken ||
          (manifest.lineage.generation() == generation && (damage_ || SnapshotDue(manifest)))) {
        snapshot_uploader_.RequestUpload({broken, generation, manifest.log_cost});
      }
      return !broken;
    }
    // The archive's log must reach the snapshot first.
    if (!broken && snapshot->id.index > manifest.index) return true;

    if (manifest.sequence > 0) QS_RETURN_IF_ERROR(log_uploader_.RotatePage(manifest));
    if (broken) {
      manifest.continues = false;
      manifest.after = manifest.index = snapshot->id.index;
      manifest.hash = snapshot->hash;
      manifest.fresh_at = absl::InfinitePast();
    }
    manifest.snapshot = snapshot->id;
    manifest.snapshot_at = core_.runtime().Wall();
    manifest.snapshot_bytes = snapshot->bytes;
    manifest.log_cost_at_snapshot = std::min(snapshot->request.log_cost, manifest.log_cost);
    return true;
  }

  // A snapshot is due when the log since the last is costly for a new follower to read, or when the
  // last is so old that it keeps objects from expiring.
  bool SnapshotDue(const Manifest& manifest) const {
    return manifest.index > manifest.snapshot.index &&
           (manifest.log_cost - manifest.log_cost_at_snapshot >=
                std::max(manifest.snapshot_bytes / 2, kMinLogCostForSnapshot) ||
            absl::AbsDuration(core_.runtime().Wall() - manifest.snapshot_at) >=
                options_.retention / 4);
  }

  Core& core_;
  const std::shared_ptr<Bucket> bucket_;
  const ArchiveOptions options_;
  CancellationToken cancellation_;
  FailureReporter publish_failures_;
  FailureReporter damage_failures_;
  std::atomic<Index> archived_ = 0;
  LogUploader log_uploader_;

  // Only the thread touches these.
  CurrentTracker current_;
  std::optional<Damage> damage_;
  bool cannot_delete_versions_ = false;
  Deadline heartbeat_at_ = Deadline::Now();  // When an idle round may next write CURRENT.

  Mutex mu_;
  CondVar changed_;
  std::optional<Deadline> close_by_ ABSL_GUARDED_BY(mu_);
  bool woken_ ABSL_GUARDED_BY(mu_) = false;

  SnapshotUploader snapshot_uploader_;
  CallbackGuard starting_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Component> NewArchiver(Core& core, std::shared_ptr<Bucket> bucket,
                                       const ArchiveOptions& options) {
  return std::make_unique<Archiver>(core, std::move(bucket), options);
}

}  // namespace qs::internal
