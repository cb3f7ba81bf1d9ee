#include "lib/replication/feed.h"

#include <algorithm>
#include <utility>

#include "lib/base/status.h"
#include "lib/replication/age_field.h"

namespace qs::internal {
namespace {

// A replica passes the root's heartbeats on at once, and makes its own only when they stop.
constexpr absl::Duration kRootHeartbeat = absl::Milliseconds(250);
constexpr absl::Duration kReplicaHeartbeat = absl::Milliseconds(400);

}  // namespace

Feed::Feed(Publisher& publisher, v1::FollowRequest request)
    : publisher_(publisher),
      core_(*publisher.core()),
      request_(std::move(request)),
      started_(core_.clock().Uptime()),
      hold_(core_.log_holds().NewHold()) {}

void Feed::Cancel() {
  cancelled_ = true;
  core_.Wake();
}

void Feed::RequestHeartbeat() {
  heartbeat_requested_ = true;
  core_.Wake();
}

void Feed::Limit(Index last) {
  limit_ = last;
  RequestHeartbeat();
}

absl::StatusOr<bool> Feed::Next(v1::Frame& frame, Deadline deadline) {
  frame.Clear();
  if (database_ == 0) {
    // Nodes are often started together; waiting here spares the follower a backoff.
    core_.Await([this] { return core_.ready() || cancelled_ || heartbeat_requested_; }, deadline);
  }
  while (true) {
    if (cancelled_) return absl::UnavailableError("the upstream ended the stream");
    const uint64_t changes = core_.changes();
    const uint64_t pulses = core_.pulses();
    const bool pulsed = heartbeat_requested_.exchange(false) || pulses != pulses_;
    pulses_ = pulses;
    {
      QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, publisher_.FullDatabase());
      QS_RETURN_IF_ERROR(database_ == 0 ? Begin(database, frame) : FillBody(*database, frame));
    }
    QS_ASSIGN_OR_RETURN(const bool new_lineage, FillState(frame));
    if (frame.body_case() != v1::Frame::BODY_NOT_SET || new_lineage || pulsed ||
        heartbeat_at_.passed()) {
      heartbeat_at_ = Deadline::After(frame.root() ? kRootHeartbeat : kReplicaHeartbeat);
      return true;
    }
    if (deadline.passed()) return false;
    core_.Await(
        [&] {
          return core_.changes() != changes || core_.pulses() != pulses_ || cancelled_ ||
                 heartbeat_requested_;
        },
        std::min({deadline, heartbeat_at_, chunk_ != nullptr ? chunk_due_ : deadline}));
    frame.Clear();
  }
}

// The first frame has no entries: the follower must judge the lineage before it is told to resync.
absl::Status Feed::Begin(const std::shared_ptr<Database>& database, v1::Frame& frame) {
  QS_ASSIGN_OR_RETURN(child_place_,
                      core_.children().Admit(request_.follower(), !request_.has_window_micros(),
                                             request_.max_children()));
  database_ = database->serial();
  sent_ = request_.snapshot() ? database->index() : request_.after();
  hold_->Renew(sent_);
  if (!request_.snapshot()) return absl::OkStatus();

  QS_ASSIGN_OR_RETURN(snapshot_slot_, publisher_.limiter().Enter());
  QS_ASSIGN_OR_RETURN(View view, View::Of(database));
  sent_ = view.head.index;
  // The view may be of a commit that is still being announced, and frames report the index.
  core_.Await([&] { return database->index() >= sent_; }, Deadline::Never());
  QS_ASSIGN_OR_RETURN(std::shared_ptr<SnapshotReader> reader,
                      SnapshotReader::Open(std::move(view), core_.clock().Wall(), request_,
                                           *frame.mutable_begin()));
  snapshot_ = core_.leases().Grant(std::move(reader));
  return absl::OkStatus();
}

absl::Status Feed::FillBody(const Database& database, v1::Frame& frame) {
  if (database.serial() != database_) return absl::OkStatus();  // FillState ends the feed.
  hold_->Renew(sent_);
  const Index reached = database.index();  // Before the limit, which covers later writes.
  const Index last = std::min(reached, limit_.load());
  if (chunk_ == nullptr && snapshot_) {
    QS_RETURN_IF_ERROR(ContinueSnapshot(frame));
  } else if (chunk_ == nullptr && sent_ < last) {
    QS_ASSIGN_OR_RETURN(const auto log, publisher_.ReadLog(database, sent_ + 1, last));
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

absl::Status Feed::ContinueSnapshot(v1::Frame& frame) {
  SnapshotLimiter& limiter = publisher_.limiter();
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

absl::StatusOr<bool> Feed::FillState(v1::Frame& frame) {
  // In this order, each holds of the next: the index has all that the age promises, and the
  // lineage covers the index.
  const absl::Duration now = core_.clock().Uptime();
  const absl::Duration age = std::max(now - core_.fresh_at(), absl::ZeroDuration());
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.database());
  if (database->serial() != database_) return absl::UnavailableError("the upstream has resynced");
  frame.set_index(database->index());
  std::shared_ptr<const Lineage> lineage = database->lineage();

  frame.set_root(core_.sole_root());
  frame.set_requested_micros(absl::ToInt64Microseconds(started_));
  frame.set_elapsed_micros(absl::ToInt64Microseconds(now - started_));
  SetAge(frame, age);
  for (const uint64_t id : core_.path()) frame.add_path(id);
  if (lineage == lineage_sent_) return false;
  frame.set_lineage(lineage->Encode());
  lineage_sent_ = std::move(lineage);
  return true;
}

}  // namespace qs::internal
