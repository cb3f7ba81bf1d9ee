#include "lib/ext/archive/archive_link.h"

#include <algorithm>
#include <deque>
#include <future>
#include <thread>
#include <utility>

#include "lib/ext/archive/later_log.h"
#include "lib/ext/archive/retention.h"
#include "lib/ext/archive/thread.h"
#include "lib/replication/age_field.h"
#include "lib/replication/stream_pump.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"
#include "lib/util/test_point.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kHeartbeat = absl::Milliseconds(250);

// Yields objects in order, reading several at once since a bucket is slow to answer.
class ReadAhead {
 public:
  ReadAhead(ArchiveSource& source, std::deque<ObjectId> ids, const CancellationToken& cancellation)
      : source_(source), cancellation_(cancellation), ids_(std::move(ids)) {}

  bool done() const { return ids_.empty(); }

  absl::StatusOr<std::string> Next() {
    constexpr size_t kMostObjects = 8;
    constexpr uint64_t kMostBytes = uint64_t{16} << 20;
    while (reads_.size() < std::min(ids_.size(), kMostObjects) && bytes_ < kMostBytes) {
      const ObjectId id = ids_[reads_.size()];
      bytes_ += id.size;
      // Where no thread can be started, get() does the reading.
      reads_.push_back(std::async([this, id] { return source_.Read(id, cancellation_); }));
    }
    absl::StatusOr<std::string> contents = reads_.front().get();
    bytes_ -= ids_.front().size;
    ids_.pop_front();
    reads_.pop_front();
    return contents;
  }

 private:
  ArchiveSource& source_;
  const CancellationToken& cancellation_;
  std::deque<ObjectId> ids_;
  uint64_t bytes_ = 0;
  std::deque<std::future<absl::StatusOr<std::string>>> reads_;
};

// A thread reads the archive and hands over one frame at a time. While it waits for a download,
// Read repeats the last state as a heartbeat.
class ArchiveStream final : public FrameStream {
 public:
  // With `until`, it shows the archive as it was at that index. CURRENT may lag behind the log
  // objects. A follower can wait for the next one, but `restoring` reads those objects too.
  ArchiveStream(std::shared_ptr<ArchiveSource> source, const v1::FollowRequest& request,
                bool restoring, std::optional<Index> until,
                std::shared_ptr<CancellationToken> cancellation)
      : source_(std::move(source)),
        request_(request),
        restoring_(restoring),
        until_(until),
        cancellation_(std::move(cancellation)),
        position_(request.snapshot() ? 0 : request.after()) {
    absl::StatusOr<std::thread> thread = StartArchiveThread("qs-archive", [this] { End(Run()); });
    if (thread.ok()) {
      thread_ = *std::move(thread);
    } else {
      End(thread.status());
    }
  }

  ~ArchiveStream() override {
    cancellation_->Cancel();
    {
      MutexLock lock(mu_);
      changed_.NotifyAll();
    }
    if (thread_.joinable()) thread_.join();
  }

  absl::StatusOr<bool> Read(v1::Frame& frame, Deadline deadline) override {
    MutexLock lock(mu_);
    const Deadline wake_at = sent_ ? std::min(deadline, heartbeat_at_) : deadline;
    while (!offered_ && ended_.ok() && changed_.Wait(mu_, wake_at)) {
    }
    frame.Clear();
    if (cancellation_->reached()) return ClosedError();
    if (offered_) {
      frame = std::move(offered_->first);
      sent_ = offered_->second;
      offered_.reset();
      changed_.NotifyAll();
    } else {
      QS_RETURN_IF_ERROR(ended_);
      if (!sent_ || !heartbeat_at_.passed()) return false;
    }
    heartbeat_at_ = Deadline::After(kHeartbeat);
    const absl::Duration now = Runtime::System().Uptime();
    frame.set_index(sent_->index);
    frame.set_elapsed_micros(absl::ToInt64Microseconds(now - started_));
    SetAge(frame, now - sent_->fresh_at);
    frame.add_path(Hash("archive"));
    return true;
  }

 private:
  struct State {
    Index index = 0;
    absl::Duration fresh_at;
  };

  void End(absl::Status status) {
    MutexLock lock(mu_);
    ended_ = std::move(status);
    changed_.NotifyAll();
  }

  absl::Status Send(v1::Frame frame) {
    MutexLock lock(mu_);
    while (offered_ && !cancellation_->reached()) changed_.Wait(mu_);
    if (cancellation_->reached()) return ClosedError();
    offered_.emplace(std::move(frame), state_);
    changed_.NotifyAll();
    return absl::OkStatus();
  }

  // Never returns OK.
  absl::Status Run() {
    QS_ASSIGN_OR_RETURN(ArchiveSource::Current current,
                        restoring_ ? PollWithLaterLog(*source_, until_, *cancellation_)
                                   : source_->Poll(nullptr, position_, *cancellation_));
    Manifest shown = current.manifest;
    if (until_) QS_RETURN_IF_ERROR(Rewind(shown));
    state_ = {until_.value_or(shown.index), until_ ? -absl::InfiniteDuration() : current.fresh_at};
    // The first frame has no body, so that the follower checks the lineage before all else.
    v1::Frame first;
    first.set_lineage(current.manifest.lineage.Encode());
    QS_RETURN_IF_ERROR(Send(std::move(first)));
    if (request_.snapshot()) QS_RETURN_IF_ERROR(SendSnapshot(shown.snapshot));

    while (true) {
      const absl::Status status = SendLog(shown);
      if (IsLost(status) && shown.snapshot.index > position_) {
        return absl::OutOfRangeError(status.message());
      }
      QS_RETURN_IF_ERROR(status);
      if (until_) return absl::UnavailableError("the archive has been read");
      do {
        QS_ASSIGN_OR_RETURN(current, source_->Poll(&current, position_, *cancellation_));
      } while (current.manifest.lineage.database == shown.lineage.database &&
               current.manifest.order() < shown.order());
      state_ = {current.manifest.index, current.fresh_at};
      v1::Frame news;
      if (current.manifest.lineage != shown.lineage) {
        news.set_lineage(current.manifest.lineage.Encode());
      }
      shown = current.manifest;
      QS_RETURN_IF_ERROR(Send(std::move(news)));
    }
  }

  absl::StatusOr<Manifest> ReadPage(const ObjectId& id) {
    QS_ASSIGN_OR_RETURN(const std::string contents, source_->Read(id, *cancellation_));
    return Manifest::Decode(contents);
  }

  // Replaces the manifest with one whose log covers `until_` and whose snapshot is not beyond it.
  absl::Status Rewind(Manifest& manifest) {
    const Index index = *until_;
    const auto lacks = [index](const std::string& reason) {
      return absl::OutOfRangeError(fmt::format("the archive lacks index {}: {}", index, reason));
    };
    if (index > manifest.index) return lacks(fmt::format("its newest is {}", manifest.index));
    pin_.emplace(source_->bucket(), 0);
    const uint64_t epoch = manifest.lineage.EpochAt(index);
    Manifest page = manifest;
    while (page.snapshot.index > index) {
      absl::StatusOr<Manifest> older =
          page.previous ? ReadPage(*page.previous) : absl::NotFoundError("no page");
      if (older.ok() && older->snapshot.index <= index) {
        const absl::Status held = source_->Read(older->snapshot, *cancellation_).status();
        if (!held.ok()) older = held;
      }
      if (absl::IsNotFound(older.status())) {
        return lacks(fmt::format("that has expired or was never published; try {} or later",
                                 page.snapshot.index));
      }
      QS_RETURN_IF_ERROR(older.status());
      if (!page.continues) {
        if (index > older->index || older->lineage.EpochAt(index) != epoch) {
          return lacks(fmt::format("it was never published; try {} or later", page.snapshot.index));
        }
        manifest = *older;
      }
      page = *std::move(older);
    }
    manifest.snapshot = page.snapshot;
    return absl::OkStatus();
  }

  absl::Status SendSnapshot(const ObjectId& id) {
    if (!pin_) pin_.emplace(source_->bucket(), id.index);
    QS_ASSIGN_OR_RETURN(const std::string contents, source_->Read(id, *cancellation_));
    QS_ASSIGN_OR_RETURN(const SnapshotIndex snapshot, SnapshotIndex::Decode(contents));
    QS_TEST_POINT("a follower copies a snapshot from the archive");
    v1::Frame begin;
    begin.mutable_begin()->set_index(id.index);
    begin.mutable_begin()->set_hash(snapshot.hash);
    begin.mutable_begin()->set_keys(snapshot.keys);
    QS_RETURN_IF_ERROR(Send(std::move(begin)));

    const bool with_values = !FollowerLayout(request_).separated();
    std::deque<ObjectId> ids;
    for (const SnapshotIndex::Part& part : snapshot.parts) {
      ids.push_back(part.keys);
      if (with_values) ids.push_back(part.values);
    }
    for (ReadAhead objects(*source_, std::move(ids), *cancellation_); !objects.done();) {
      QS_ASSIGN_OR_RETURN(std::string records, objects.Next());
      if (with_values) {
        QS_ASSIGN_OR_RETURN(const std::string values, objects.Next());
        QS_ASSIGN_OR_RETURN(records, JoinValues(records, values));
      }
      v1::Frame frame;
      frame.mutable_records()->set_data(std::move(records));
      QS_RETURN_IF_ERROR(Send(std::move(frame)));
    }
    v1::Frame end;
    end.mutable_end()->set_digest(snapshot.digest);
    position_ = id.index;
    return Send(std::move(end));
  }

  absl::Status SendLog(const Manifest& manifest) {
    constexpr size_t kShortBacklog = 8;
    QS_ASSIGN_OR_RETURN(
        std::deque<ObjectId> ids,
        FindLog(manifest, position_, [this](const ObjectId& id) { return ReadPage(id); }));
    if (ids.size() > kShortBacklog && !pin_) pin_.emplace(source_->bucket(), position_);
    const bool short_backlog = ids.size() <= kShortBacklog;
    for (ReadAhead segments(*source_, std::move(ids), *cancellation_);
         !segments.done() && position_ < state_.index;) {
      QS_ASSIGN_OR_RETURN(const std::string segment, segments.Next());
      v1::Frame frame;
      for (ByteReader reader(segment); !reader.empty();) {
        const std::string_view encoded = reader.Bytes();
        QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
        if (entry.index <= position_ || entry.index > state_.index) continue;
        PutBytes(*frame.mutable_entries()->mutable_data(), encoded);
        position_ = entry.index;
      }
      QS_RETURN_IF_ERROR(Send(std::move(frame)));
    }
    // The pin outlasts the first call, since what was published while a snapshot was being copied
    // shows only in the next CURRENT.
    if (std::exchange(polled_again_, true) && short_backlog) pin_.reset();
    return absl::OkStatus();
  }

  const std::shared_ptr<ArchiveSource> source_;
  const v1::FollowRequest request_;
  const bool restoring_;
  const std::optional<Index> until_;
  const std::shared_ptr<CancellationToken> cancellation_;
  const absl::Duration started_ = Runtime::System().Uptime();

  // Used only by the thread.
  Index position_;
  State state_;
  std::optional<Pin> pin_;
  bool polled_again_ = false;

  Mutex mu_;
  CondVar changed_;
  std::optional<std::pair<v1::Frame, State>> offered_ ABSL_GUARDED_BY(mu_);
  std::optional<State> sent_ ABSL_GUARDED_BY(mu_);
  Deadline heartbeat_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  absl::Status ended_ ABSL_GUARDED_BY(mu_);
  std::thread thread_;
};

class ArchiveLink final : public Link {
 public:
  explicit ArchiveLink(std::shared_ptr<ArchiveSource> source, bool restoring = false,
                       std::optional<Index> until = std::nullopt)
      : source_(std::move(source)), restoring_(restoring), until_(until) {}

  bool IsLastResort() const override { return true; }
  void Connect(Deadline /*deadline*/) override {}

  std::unique_ptr<FrameStream> Follow(const v1::FollowRequest& request) override {
    const auto cancellation = std::make_shared<CancellationToken>();
    MutexLock lock(mu_);
    if (closed_) cancellation->Cancel();
    std::erase_if(cancellations_,
                  [](const std::weak_ptr<CancellationToken>& old) { return old.expired(); });
    cancellations_.push_back(cancellation);
    return std::make_unique<ArchiveStream>(source_, request, restoring_, until_, cancellation);
  }

  Cancel Fetch(const v1::FetchRequest& /*request*/, Deadline /*deadline*/, OnReply done) override {
    Runtime::System().RunSoon(Pool::kBackground, [done = std::move(done)] {
      done(absl::UnimplementedError("values cannot be fetched from an archive"));
    });
    return [] {};
  }

  void Close() override {
    MutexLock lock(mu_);
    closed_ = true;
    for (const std::weak_ptr<CancellationToken>& weak : cancellations_) {
      if (const std::shared_ptr<CancellationToken> cancellation = weak.lock())
        cancellation->Cancel();
    }
  }

 private:
  const std::shared_ptr<ArchiveSource> source_;
  const bool restoring_;
  const std::optional<Index> until_;
  Mutex mu_;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::weak_ptr<CancellationToken>> cancellations_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> DialArchive(const ArchiveSourceOptions& options) {
  QS_ASSIGN_OR_RETURN(auto source, ArchiveSource::Open(options));
  return std::make_unique<ArchiveLink>(std::move(source));
}

absl::Status LoadArchive(std::shared_ptr<ArchiveSource> source, std::optional<Index> index,
                         Core& core) {
  v1::FollowRequest request;
  request.set_snapshot(true);
  ArchiveLink link(std::move(source), /*restoring=*/true, index);
  return StreamPump(core, link, request, {}).RunUntil([&] { return core.ready(); });
}

}  // namespace qs::internal
