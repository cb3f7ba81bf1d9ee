#include "lib/replication/replication_source.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/replication/historical_lookup.h"
#include "lib/replication/shared_by_senders.h"
#include "lib/replication/tree_message.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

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

absl::Status ReplicationSource::Fetch(const v1::FetchRequest& request, v1::FetchReply& reply,
                                      FetchResults* later) const {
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
  return relay != nullptr ? relay->Serve(*database, request, reply, later)
                          : LookUpVersions(*database, request, reply);
}

std::shared_ptr<SharedBySenders> ReplicationSource::Share() {
  MutexLock lock(mu_);
  std::shared_ptr<SharedBySenders> shared = shared_.lock();
  if (shared == nullptr) shared_ = shared = std::make_shared<SharedBySenders>(*core_);
  return shared;
}

}  // namespace qs::internal
