#include "lib/replication/log_sender.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/replication/shared_by_senders.h"
#include "lib/util/status.h"

namespace qs::internal {

LogSender::LogSender(ReplicationSource& source, v1::FollowRequest request,
                     std::function<void()> waker)
    : source_(source),
      core_(*source.core()),
      request_(std::move(request)),
      waker_(std::move(waker)),
      started_(core_.runtime().Uptime()),
      shared_(source.Share()),
      hold_(core_.log_holds().NewHold()),
      heartbeats_(core_.notifier().heartbeats()) {
  subscription_.emplace(core_.log_tail(), waker_);
}

LogSender::~LogSender() {
  subscription_.reset();
  chunk_timer_guard_.Close();
  if (chunk_timer_) Runtime::System().CancelTimer(*chunk_timer_);
}

void LogSender::Cancel() {
  cancelled_ = true;
  waker_();
}

void LogSender::RequestHeartbeat() {
  heartbeat_requested_ = true;
  waker_();
}

void LogSender::Limit(Index last) {
  limit_ = last;
  RequestHeartbeat();
}

absl::StatusOr<LogSender::Polled> LogSender::Poll(v1::Frame& frame, bool may_block) {
  frame.Clear();
  if (cancelled_) return absl::UnavailableError("the upstream ended the stream");
  const uint64_t heartbeats = core_.notifier().heartbeats();
  const bool asked = heartbeat_requested_.exchange(false);
  const bool heartbeat = std::exchange(heartbeats_, heartbeats) != heartbeats || asked;
  // Nodes are often started together; waiting for a heartbeat spares the follower a backoff.
  if (!core_.ready() && !core_.closed() && !heartbeat) return Polled::kNothing;
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, source_.FullDatabase());

  if (database_serial_ == 0) {
    if (request_.snapshot() && !may_block) return Polled::kNeedsDisk;
    QS_RETURN_IF_ERROR(Begin(database));
  }
  QS_RETURN_IF_ERROR(CheckSame(*database));
  if (lineage_sent_ != nullptr) {
    QS_ASSIGN_OR_RETURN(const bool done, FillBody(*database, may_block, frame));
    if (!done) {
      if (heartbeat) heartbeat_requested_ = true;
      return Polled::kNeedsDisk;
    }
  } else if (snapshot_begin_) {
    // The snapshot may include a commit that has not ended yet. A frame must not report an index
    // below that of its own snapshot.
    if (database->index() < sent_) return Polled::kNothing;
    *frame.mutable_begin() = *std::exchange(snapshot_begin_, std::nullopt);
  }
  if (frame.body_case() == v1::Frame::BODY_NOT_SET && !heartbeat &&
      database->lineage() == lineage_sent_) {
    return Polled::kNothing;
  }
  QS_RETURN_IF_ERROR(FillState(frame));
  return Polled::kFrame;
}

// The first frame has no entries: the follower must judge the lineage before it is told to resync.
absl::Status LogSender::Begin(const std::shared_ptr<Database>& database) {
  const bool replica = !FollowerLayout(request_).separated();
  QS_ASSIGN_OR_RETURN(child_place_, core_.topology().children().Admit(request_.follower(), replica,
                                                                      request_.max_children()));
  database_serial_ = database->serial();
  sent_ = request_.snapshot() ? database->index() : request_.after();
  hold_->Renew(sent_);
  if (!request_.snapshot()) return absl::OkStatus();

  QS_ASSIGN_OR_RETURN(View view, View::Of(database));
  QS_ASSIGN_OR_RETURN(const uint32_t format, view.SnapshotFormat());
  QS_RETURN_IF_ERROR(CheckReads(format, "the upstream's data"));
  QS_ASSIGN_OR_RETURN(snapshot_slot_, source_.limiter().Enter());
  sent_ = view.head.index;
  QS_ASSIGN_OR_RETURN(std::shared_ptr<SnapshotReader> reader,
                      SnapshotReader::Open(std::move(view), core_.runtime().Wall(), request_,
                                           snapshot_begin_.emplace()));
  snapshot_ = core_.handles().Grant(std::move(reader));
  return absl::OkStatus();
}

absl::Status LogSender::CheckSame(const Database& database) const {
  if (database.serial() == database_serial_) return absl::OkStatus();
  return absl::UnavailableError("the upstream has resynced");
}

// On FailedPrecondition, every release reports the message, keeps its data and tries again later.
absl::Status LogSender::CheckReads(uint32_t format, std::string_view what) const {
  const uint32_t reads = std::max(request_.format(), kFirstFormat);
  if (format <= reads) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("upgrade this node: {} is in format {}, and this node's qs reads only up to {}",
                  what, format, reads));
}

absl::StatusOr<bool> LogSender::FillBody(const Database& database, bool may_block,
                                         v1::Frame& frame) {
  hold_->Renew(sent_);
  // The index is read first, so that a limit which was set before a write always applies to it.
  const Index reached = core_.log_tail().LastToSend(database);
  const Index last = std::min(reached, limit_.load());
  if (chunk_ == nullptr && snapshot_) {
    if (!may_block) return false;
    QS_RETURN_IF_ERROR(ContinueSnapshot(frame));
  } else if (chunk_ == nullptr && sent_ < last) {
    const auto read = shared_->ReadLog(database, sent_ + 1, last, may_block);
    // An older follower may have stopped at an entry that has been trimmed since. A snapshot would
    // take it only as far as the next such entry, and it would copy the data again and again.
    if (absl::IsOutOfRange(read.status())) {
      QS_RETURN_IF_ERROR(CheckReads(database.format(), "the upstream's log"));
    }
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<const LogChunk> log, read);
    if (log == nullptr) return may_block;
    QS_RETURN_IF_ERROR(CheckReads(log->format, "the upstream's next write"));
    sent_ = log->last;
    chunk_ = {log, &log->chunk};
  }
  if (chunk_ == nullptr || !chunk_due_.passed()) return true;

  v1::Piece& piece = snapshot_ ? *frame.mutable_records() : *frame.mutable_entries();
  chunk_offset_ = chunk_->CutPiece(chunk_offset_, piece);
  if (!piece.more()) {
    chunk_ = nullptr;
    chunk_offset_ = 0;
  }
  return true;
}

absl::Status LogSender::ContinueSnapshot(v1::Frame& frame) {
  SnapshotLimiter& limiter = source_.limiter();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<SnapshotReader> reader, snapshot_->Use());
  QS_ASSIGN_OR_RETURN(const std::string_view records, reader->Next(limiter.chunk_bytes()));
  if (records.empty()) {
    frame.mutable_end()->set_digest(reader->digest());
    snapshot_.reset();
    snapshot_slot_.reset();
  } else {
    chunk_ = std::make_shared<Chunk>(records);
    chunk_due_ = limiter.Schedule(chunk_->size());
    if (!chunk_due_.passed()) {
      chunk_timer_ = Runtime::System().RunAt(chunk_due_, chunk_timer_guard_.Wrap(waker_));
    }
  }
  return absl::OkStatus();
}

absl::Status LogSender::FillState(v1::Frame& frame) {
  // Commits and a promote may go on meanwhile, so the order of these reads matters. The role comes
  // first, since a follower may be ahead of a replica but never of a root. The index is read after
  // the age, so it includes every write that the age vouches for. The lineage is read last, so it
  // has the epoch of that index.
  frame.set_root(core_.sole_root());
  const absl::Duration now = core_.runtime().Uptime();
  const absl::Duration age = std::max(now - core_.freshness().fresh_at(), absl::ZeroDuration());
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  QS_RETURN_IF_ERROR(CheckSame(*database));
  frame.set_index(database->index());
  std::shared_ptr<const Lineage> lineage = database->lineage();

  frame.set_requested_micros(absl::ToInt64Microseconds(started_));
  frame.set_elapsed_micros(absl::ToInt64Microseconds(now - started_));
  SetAge(frame, age);
  for (const uint64_t id : core_.topology().path()) frame.add_path(id);
  if (lineage != lineage_sent_) frame.set_lineage(lineage->Encode());
  lineage_sent_ = std::move(lineage);
  return absl::OkStatus();
}

BlockingLogSender::BlockingLogSender(ReplicationSource& source, v1::FollowRequest request)
    : sender_(source, std::move(request), [this] { Wake(); }) {}

absl::StatusOr<bool> BlockingLogSender::Next(v1::Frame& frame, Deadline deadline) {
  while (true) {
    QS_ASSIGN_OR_RETURN(const LogSender::Polled polled, sender_.Poll(frame, /*may_block=*/true));
    if (polled == LogSender::Polled::kFrame) return true;
    MutexLock lock(mu_);
    while (!pending_) {
      if (!woken_.Wait(mu_, deadline)) return false;
    }
    pending_ = false;
  }
}

void BlockingLogSender::Wake() {
  {
    MutexLock lock(mu_);
    pending_ = true;
  }
  woken_.NotifyOne();
}

}  // namespace qs::internal
