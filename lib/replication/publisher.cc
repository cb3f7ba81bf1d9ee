#include "lib/replication/publisher.h"

#include <algorithm>
#include <utility>

#include "lib/base/coding.h"
#include "lib/base/status.h"
#include "lib/replication/fetch_server.h"
#include "lib/replication/tree_message.h"

namespace qs::internal {
namespace {

// A replica passes the root's heartbeats on at once, and makes its own only when they stop.
constexpr absl::Duration kRootHeartbeat = absl::Milliseconds(250);
constexpr absl::Duration kReplicaHeartbeat = absl::Milliseconds(400);

absl::StatusOr<std::shared_ptr<Database>> FullDatabase(const Core& core) {
  if (core.role() == Role::kProxy) {
    return absl::FailedPreconditionError("this node is a proxy; name a replica or the root");
  }
  return core.ReadableDatabase();
}

absl::StatusOr<std::shared_ptr<const Publisher::LogChunk>> EncodeLog(Core& core,
                                                                     const Database& database,
                                                                     Index first, Index last) {
  std::string entries;
  Index reached = first - 1;
  QS_RETURN_IF_ERROR(database.ReadLog(first, last, [&](std::string_view entry) {
    PutBytes(entries, entry);
    ++reached;
    core.Count(Counter::kEntriesEncoded);
    return entries.size() < kChunkBytes;
  }));
  return std::make_shared<Publisher::LogChunk>(
      Publisher::LogChunk{Chunk(std::move(entries)), reached});
}

absl::Status ServeFromHistory(const Database& database, const v1::FetchRequest& request,
                              v1::FetchReply& reply) {
  constexpr size_t kMaxReplyBytes = 2 * kMaxValueBytes;
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  size_t bytes = 0;
  for (const v1::FetchRequest::Version& version : request.versions()) {
    v1::FetchReply::Value& value = *reply.add_values();
    if (version.index() > reply.index()) continue;
    if (version.epoch() != lineage->EpochAt(version.index())) {
      value.set_other_history(true);
      continue;
    }
    StoredResult found = database.FindAt(version.key(), version.index());
    if (absl::IsOutOfRange(found.status())) continue;
    QS_RETURN_IF_ERROR(found.status());
    if (!found->has_value() || (*found)->index != version.index()) continue;
    if ((bytes += (*found)->bytes.size()) > kMaxReplyBytes) {
      return absl::InvalidArgumentError("a fetch asked for more than 32 MiB");
    }
    value.set_data(std::move((*found)->bytes));
  }
  return absl::OkStatus();
}

void AnswerProbe(Core& core, const v1::FetchRequest& request, v1::FetchReply& reply) {
  core.children().NoteReport(FromMessage(request.tree()));
  const absl::Duration age = core.age();
  if (age != absl::InfiniteDuration()) reply.set_age_micros(absl::ToInt64Microseconds(age));
  for (const uint64_t id : core.path()) reply.add_path(id);
  reply.set_root(core.role() == Role::kRoot);
  reply.set_replica_children(core.children().replicas());
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> SnapshotLimiter::Enter() {
  MutexLock lock(mu_);
  if (free_slots_ == 0) {
    return absl::ResourceExhaustedError("the upstream is sending as many snapshots as it may");
  }
  --free_slots_;
  return std::shared_ptr<void>(this, [this](void*) {
    MutexLock lock(mu_);
    ++free_slots_;
  });
}

Deadline SnapshotLimiter::Schedule(size_t bytes) {
  MutexLock lock(mu_);
  const absl::Duration cost =
      absl::Seconds(static_cast<double>(bytes) / static_cast<double>(bytes_per_second_));
  return std::exchange(free_at_, Deadline::After(free_at_.remaining() + cost));
}

size_t SnapshotLimiter::chunk_bytes() const {
  return std::clamp<uint64_t>(bytes_per_second_ / 10, 1, kChunkBytes);
}

absl::Status Publisher::Fetch(const v1::FetchRequest& request, v1::FetchReply& reply) const {
  FetchServer* const relay = request.to_relay() ? core_->Find<FetchServer>() : nullptr;
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database,
                      relay != nullptr ? core_->ReadableDatabase() : FullDatabase(*core_));
  if (request.database() != 0 && request.database() != database->lineage()->database) {
    return absl::FailedPreconditionError("this node holds another database");
  }
  reply.set_index(database->index());
  if (request.versions().empty()) {
    AnswerProbe(*core_, request, reply);
  } else if (const std::string_view trace = ValidTraceparent(request.traceparent());
             !trace.empty()) {
    core_->Log(LogLevel::kDebug,
               fmt::format("traceparent={} asked for {} at index {}", trace,
                           Quote(request.versions(0).key()), request.versions(0).index()));
  }
  return relay != nullptr ? relay->Serve(*database, request, reply)
                          : ServeFromHistory(*database, request, reply);
}

struct Publisher::Shared {
  Shared(uint64_t database, Index first) : database(database), first(first) {}

  const uint64_t database;
  const Index first;
  Mutex mu;  // Held while encoding, so that the others wait for the result.
  std::weak_ptr<const LogChunk> chunk ABSL_GUARDED_BY(mu);
  std::shared_ptr<const LogChunk> kept ABSL_GUARDED_BY(mu);  // Unless it is very large.
};

absl::StatusOr<std::shared_ptr<const Publisher::LogChunk>> Publisher::ReadLog(
    const Database& database, Index first, Index last) {
  constexpr size_t kRecentChunks = 16;
  if (first <= database.bounds().log_trimmed)
    return EncodeLog(*core_, database, first, last);  // Fails.
  std::shared_ptr<Shared> shared;
  {
    MutexLock lock(mu_);
    for (const std::shared_ptr<Shared>& recent : recent_) {
      if (recent->database == database.serial() && recent->first == first) shared = recent;
    }
    if (shared == nullptr) {
      shared = recent_.emplace_back(std::make_shared<Shared>(database.serial(), first));
      if (recent_.size() > kRecentChunks) recent_.pop_front();
    }
  }
  MutexLock lock(shared->mu);
  std::shared_ptr<const LogChunk> chunk = shared->chunk.lock();
  if (chunk != nullptr && chunk->last <= last) return chunk;
  QS_ASSIGN_OR_RETURN(chunk, EncodeLog(*core_, database, first, last));
  shared->chunk = chunk;
  if (chunk->chunk.size() <= 2 * kChunkBytes) shared->kept = chunk;
  return chunk;
}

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
      QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, FullDatabase(core_));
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
  QS_ASSIGN_OR_RETURN(std::string records, reader->Next(limiter.chunk_bytes()));
  if (records.empty()) {
    frame.mutable_end()->set_digest(reader->digest());
    snapshot_.reset();
    snapshot_slot_.reset();
  } else {
    chunk_ = std::make_shared<Chunk>(std::move(records));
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
  frame.set_elapsed_micros(absl::ToInt64Microseconds(now - started_));
  if (age != absl::InfiniteDuration()) frame.set_age_micros(absl::ToInt64Microseconds(age));
  for (const uint64_t id : core_.path()) frame.add_path(id);
  if (lineage == lineage_sent_) return false;
  frame.set_lineage(lineage->Encode());
  lineage_sent_ = std::move(lineage);
  return true;
}

}  // namespace qs::internal
