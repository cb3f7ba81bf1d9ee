#include "lib/replication/replication_source.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/replication/historical_lookup.h"
#include "lib/replication/tree_message.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::StatusOr<std::shared_ptr<const ReplicationSource::LogChunk>> EncodeLog(
    Core& core, const Database& database, Index first, Index last) {
  std::string entries;
  Index reached = first - 1;
  QS_RETURN_IF_ERROR(database.ReadLog(first, last, [&](std::string_view entry) {
    PutBytes(entries, entry);
    ++reached;
    core.counters().Increment(Counter::kEntriesEncoded);
    return entries.size() < kChunkBytes;
  }));
  return std::make_shared<ReplicationSource::LogChunk>(
      ReplicationSource::LogChunk{Chunk(entries), reached});
}

void AcceptTreeReport(Core& core, const v1::FetchRequest& request) {
  core.topology().children().NoteReport(FromMessage(request.tree()));
}

void AnswerClockReading(const Core& core, v1::FetchReply& reply) {
  reply.set_clock_micros(absl::ToInt64Microseconds(core.runtime().Uptime()));
}

void AnswerProbe(const Core& core, const Lineage& lineage, v1::FetchReply& reply) {
  SetAge(reply, core.freshness().age());
  for (const uint64_t id : core.topology().path()) reply.add_path(id);
  reply.set_root(core.role() == Role::kRoot);
  reply.set_replica_children(core.topology().children().replicas());
  reply.set_generation(lineage.generation());
  reply.set_generation_id(lineage.generation_id());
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

absl::StatusOr<std::shared_ptr<Database>> ReplicationSource::FullDatabase() const {
  if (Layout::Of(core_->role()).separated()) {
    return absl::FailedPreconditionError("this node is a proxy; name a replica or the root");
  }
  return core_->db().Readable();
}

absl::Status ReplicationSource::Fetch(const v1::FetchRequest& request,
                                      v1::FetchReply& reply) const {
  FetchServer* const relay = request.to_relay() ? core_->parts().relay() : nullptr;
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database,
                      relay != nullptr ? core_->db().Readable() : FullDatabase());
  if (request.database() != 0 && request.database() != database->lineage()->database) {
    return absl::FailedPreconditionError("this node holds another database");
  }
  reply.set_index(database->index());
  if (request.versions().empty()) {
    AcceptTreeReport(*core_, request);
    AnswerProbe(*core_, *database->lineage(), reply);
    AnswerClockReading(*core_, reply);
  } else if (const std::string_view trace = ValidTraceparent(request.traceparent());
             !trace.empty()) {
    core_->Log(LogLevel::kDebug,
               fmt::format("traceparent={} asked for {} at index {}", trace,
                           Quote(request.versions(0).key()), request.versions(0).index()));
  }
  return relay != nullptr ? relay->Serve(*database, request, reply)
                          : LookUpVersions(*database, request, reply);
}

struct ReplicationSource::Shared {
  Shared(uint64_t database, Index first) : database(database), first(first) {}

  const uint64_t database;
  const Index first;
  Mutex mu;  // Held while encoding, so that the others wait for the result.
  std::weak_ptr<const LogChunk> chunk ABSL_GUARDED_BY(mu);
  std::shared_ptr<const LogChunk> kept ABSL_GUARDED_BY(mu);  // Unless it is very large.
};

absl::StatusOr<std::shared_ptr<const ReplicationSource::LogChunk>> ReplicationSource::ReadLog(
    const Database& database, Index first, Index last) {
  constexpr size_t kRecentChunks = 16;
  // A trimmed entry may still be in a recent chunk. Reading the log gives the proper error.
  if (first <= database.watermarks().log_trimmed) return EncodeLog(*core_, database, first, last);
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

}  // namespace qs::internal
