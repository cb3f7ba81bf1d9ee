#include "lib/replication/log_sender.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// A replica passes the root's heartbeats on at once, and makes its own only when they stop.
constexpr absl::Duration kRootHeartbeat = absl::Milliseconds(250);
constexpr absl::Duration kReplicaHeartbeat = absl::Milliseconds(400);

}  // namespace

LogSender::LogSender(ReplicationSource& source, v1::FollowRequest request)
    : source_(source),
      core_(*source.core()),
      request_(std::move(request)),
      started_(core_.runtime().Uptime()),
      hold_(core_.log_holds().NewHold()) {}

void LogSender::Cancel() {
  cancelled_ = true;
  waiter_.Wake();
}

void LogSender::RequestHeartbeat() {
  heartbeat_requested_ = true;
  waiter_.Wake();
}

void LogSender::Limit(Index last) {
  limit_ = last;
  RequestHeartbeat();
}

absl::StatusOr<bool> LogSender::Next(v1::Frame& frame, Deadline deadline) {
  frame.Clear();
  if (database_serial_ == 0) {
    // Nodes are often started together; waiting here spares the follower a backoff.
    waiter_.Await([this] { return core_.ready() || cancelled_ || heartbeat_requested_; }, deadline);
  }
  while (true) {
    if (cancelled_) return absl::UnavailableError("the upstream ended the stream");
    const uint64_t changes = core_.notifier().changes();
    const uint64_t heartbeats = core_.notifier().heartbeats();
    const bool requested = heartbeat_requested_.exchange(false) || heartbeats != heartbeats_;
    heartbeats_ = heartbeats;
    {
      QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, source_.FullDatabase());
      QS_RETURN_IF_ERROR(database_serial_ == 0 ? Begin(database, frame)
                                               : FillBody(*database, frame));
    }
    QS_ASSIGN_OR_RETURN(const bool new_lineage, FillState(frame));
    if (frame.body_case() != v1::Frame::BODY_NOT_SET || new_lineage || requested ||
        heartbeat_at_.passed()) {
      heartbeat_at_ = Deadline::After(frame.root() ? kRootHeartbeat : kReplicaHeartbeat);
      return true;
    }
    if (deadline.passed()) return false;
    waiter_.Await(
        [&] {
          return core_.notifier().changes() != changes ||
                 core_.notifier().heartbeats() != heartbeats_ || cancelled_ || heartbeat_requested_;
        },
        std::min({deadline, heartbeat_at_, chunk_ != nullptr ? chunk_due_ : deadline}));
    frame.Clear();
  }
}

// The first frame has no entries: the follower must judge the lineage before it is told to resync.
absl::Status LogSender::Begin(const std::shared_ptr<Database>& database, v1::Frame& frame) {
  const bool replica = !FollowerLayout(request_).separated();
  QS_ASSIGN_OR_RETURN(child_place_, core_.topology().children().Admit(request_.follower(), replica,
                                                                      request_.max_children()));
  database_serial_ = database->serial();
  sent_ = request_.snapshot() ? database->index() : request_.after();
  hold_->Renew(sent_);
  if (!request_.snapshot()) return absl::OkStatus();

  QS_ASSIGN_OR_RETURN(snapshot_slot_, source_.limiter().Enter());
  QS_ASSIGN_OR_RETURN(View view, View::Of(database));
  sent_ = view.head.index;
  // The view may include a commit that is not announced yet. A frame must not report an index
  // below that of its own snapshot.
  waiter_.Await([&] { return database->index() >= sent_; }, Deadline::Never());
  QS_ASSIGN_OR_RETURN(std::shared_ptr<SnapshotReader> reader,
                      SnapshotReader::Open(std::move(view), core_.runtime().Wall(), request_,
                                           *frame.mutable_begin()));
  snapshot_ = core_.handles().Grant(std::move(reader));
  return absl::OkStatus();
}

absl::Status LogSender::FillBody(const Database& database, v1::Frame& frame) {
  if (database.serial() != database_serial_) return absl::OkStatus();  // FillState ends the stream.
  hold_->Renew(sent_);
  // The index is read first, so that a limit which was set before a write always applies to it.
  const Index reached = database.index();
  const Index last = std::min(reached, limit_.load());
  if (chunk_ == nullptr && snapshot_) {
    QS_RETURN_IF_ERROR(ContinueSnapshot(frame));
  } else if (chunk_ == nullptr && sent_ < last) {
    QS_ASSIGN_OR_RETURN(const auto log, source_.ReadLog(database, sent_ + 1, last));
    sent_ = log->last;
    chunk_ = {log, &log->chunk};
  }
  if (chunk_ == nullptr || !chunk_due_.passed()) return absl::OkStatus();

  v1::Piece& piece = snapshot_ ? *frame.mutable_records() : *frame.mutable_entries();
  chunk_offset_ = chunk_->CutPiece(chunk_offset_, piece);
  if (!piece.more()) {
    chunk_ = nullptr;
    chunk_offset_ = 0;
  }
  return absl::OkStatus();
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
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> LogSender::FillState(v1::Frame& frame) {
  // Commits go on meanwhile, so the order of these reads matters. The index is read after the age,
  // so it includes every write that the age vouches for. The lineage is read last, so it has the
  // epoch of that index.
  const absl::Duration now = core_.runtime().Uptime();
  const absl::Duration age = std::max(now - core_.freshness().fresh_at(), absl::ZeroDuration());
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  if (database->serial() != database_serial_) {
    return absl::UnavailableError("the upstream has resynced");
  }
  frame.set_index(database->index());
  std::shared_ptr<const Lineage> lineage = database->lineage();

  frame.set_root(core_.sole_root());
  frame.set_requested_micros(absl::ToInt64Microseconds(started_));
  frame.set_elapsed_micros(absl::ToInt64Microseconds(now - started_));
  SetAge(frame, age);
  for (const uint64_t id : core_.topology().path()) frame.add_path(id);
  if (lineage == lineage_sent_) return false;
  frame.set_lineage(lineage->Encode());
  lineage_sent_ = std::move(lineage);
  return true;
}

}  // namespace qs::internal
