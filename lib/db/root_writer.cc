#include "lib/db/root_writer.h"

#include <future>
#include <optional>
#include <utility>
#include <vector>

#include "lib/db/batch_effect.h"
#include "lib/db/history.h"
#include "lib/db/prefix_condition.h"
#include "lib/storage/transaction.h"
#include "lib/util/check.h"
#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal {
namespace {

// A group is closed at this size, so that a small write does not wait long for large ones.
constexpr size_t kGroupBytes = size_t{8} << 20;

// Prefixes are looked up in the database, which lacks the writes of a commit in progress. So a
// batch that has any is the first of its group.
bool ReadsPrefixes(const PreparedBatch& batch) {
  return batch.deletes_prefixes() || !batch.prefix_conditions().empty();
}

// Checks the batch's conditions on prefixes, and sets `expanded` if it deletes any.
absl::Status ResolvePrefixes(const Transaction& transaction, const PreparedBatch& batch,
                             std::optional<PreparedBatch>& expanded) {
  QS_DCHECK(transaction.empty());
  for (const auto& [prefix, since] : batch.prefix_conditions()) {
    QS_RETURN_IF_ERROR(CheckPrefixUnchanged(transaction.database(), prefix, since));
  }
  if (batch.deletes_prefixes()) {
    QS_ASSIGN_OR_RETURN(expanded, batch.WithPrefixesExpanded(transaction.database().engine()));
  }
  return absl::OkStatus();
}

// Roughly the memory that the batch takes, which for tiny keys is far more than their bytes.
size_t QueuedBytes(const PreparedBatch& batch) {
  constexpr size_t kBytesPerOperation = 32;
  return batch.size_bytes() + batch.message().size() +
         kBytesPerOperation * (batch.mutations() + batch.conditions());
}

absl::Status NotAwaited() {
  return absl::CancelledError("the writer has left; nothing was written");
}

}  // namespace

struct RootWriter::Request {
  Request(PreparedBatch batch, RequestId request_id)
      : batch(std::move(batch)), request_id(request_id) {}

  PreparedBatch batch;
  std::optional<PreparedBatch> expanded;  // With the keys of the prefixes that it deletes.
  const RequestId request_id;
  absl::StatusOr<Index> result;
  size_t keys_expired = 0;  // If it is committed.
  Done done;                // Null if its writer waits.
  Awaited awaited;
};

struct RootWriter::Group {
  std::deque<Request> members;
  size_t bytes = 0;
  // What its asynchronous members count towards the bounds on the queue.
  size_t queued_writes = 0;
  size_t queued_bytes = 0;
  bool has_leader = false;
  // Unlike a condition variable, a future lets all its waiters leave without taking a lock.
  std::optional<std::promise<void>> turn;       // If its leader waits for that.
  std::optional<std::promise<void>> committed;  // If any other member waits.
  std::shared_future<void> committed_future;
};

RootWriter::RootWriter(Core& core, CompressionOptions compression, SharedLog* shared)
    : core_(core), compression_(compression), shared_(shared) {}

RootWriter::~RootWriter() { RootWriter::Stop(); }

absl::StatusOr<RootWriter*> RootWriter::Of(const Core& core) {
  QS_RETURN_IF_ERROR(core.CheckLeads());
  if (RootWriter* writer = core.parts().writer()) return writer;
  return absl::FailedPreconditionError("this root was opened as a replica, only to be read");
}

absl::StatusOr<Index> RootWriter::Write(const Batch& batch, RequestId request_id) {
  PreparedBatch prepared = NewBatch();
  QS_RETURN_IF_ERROR(prepared.AddAll(batch));
  return Write(std::move(prepared), request_id);
}

absl::Status RootWriter::Prepare(PreparedBatch& batch, RequestId request_id) {
  QS_RETURN_IF_ERROR(core_.CheckLeads());
  if (request_id.nonce != 0 && shared_ == nullptr) {
    return absl::FailedPreconditionError("this root is not on etcd, so it cannot honour a ticket");
  }
  batch.Sort();
  encodes_ += batch.encodes().count;
  encode_input_bytes_ += batch.encodes().input_bytes;
  encode_output_bytes_ += batch.encodes().output_bytes;
  return absl::OkStatus();
}

RootWriter::Request& RootWriter::Enqueue(PreparedBatch batch, RequestId request_id) {
  const auto has_room = [this](const Group& group) {
    return group.bytes < kGroupBytes && !(shared_ && group.members.size() == SharedLog::kMaxWrites);
  };
  if (groups_.empty() || !has_room(*groups_.back()) || ReadsPrefixes(batch)) {
    groups_.push_back(std::make_shared<Group>());
  }
  groups_.back()->bytes += batch.size_bytes();
  return groups_.back()->members.emplace_back(std::move(batch), request_id);
}

absl::StatusOr<Index> RootWriter::Write(PreparedBatch batch, RequestId request_id) {
  QS_RETURN_IF_ERROR(Prepare(batch, request_id));
  std::shared_ptr<Group> group;
  Request* request = nullptr;
  bool leads = false;
  std::shared_future<void> awaited;  // The group's commit; for its leader, the turn.
  {
    MutexLock lock(mu_);
    request = &Enqueue(std::move(batch), request_id);
    group = groups_.back();
    leads = !std::exchange(group->has_leader, true);
    if (!leads) {
      if (!group->committed) group->committed_future = group->committed.emplace().get_future();
      awaited = group->committed_future;
    } else if (std::exchange(turn_taken_, true)) {
      awaited = group->turn.emplace().get_future();
    }
  }
  if (awaited.valid()) awaited.wait();
  if (leads) CommitNext();
  return std::move(request->result);
}

bool RootWriter::WriteAsync(PreparedBatch batch, RequestId request_id, Done done, Awaited awaited) {
  absl::Status status = Prepare(batch, request_id);
  if (status.ok()) {
    MutexLock lock(mu_);
    if (stopped_) {
      status = ClosedError();
    } else if (queued_writes_ >= kMaxQueuedWrites || queued_bytes_ >= kMaxQueuedBytes) {
      return false;
    } else if (!thread_.joinable()) {
      absl::StatusOr<std::thread> thread = StartThread("qs-writer", [this] { RunWriterThread(); });
      status = thread.status();
      if (thread.ok()) thread_ = *std::move(thread);
    }
    if (status.ok()) {
      const size_t bytes = QueuedBytes(batch);
      Request& request = Enqueue(std::move(batch), request_id);
      request.done = std::move(done);
      request.awaited = std::move(awaited);
      ++groups_.back()->queued_writes;
      ++queued_writes_;
      groups_.back()->queued_bytes += bytes;
      queued_bytes_ += bytes;
      if (!turn_taken_) PassTurn();
      return true;
    }
  }
  done(status);
  return true;
}

void RootWriter::CommitNext() {
  std::shared_ptr<Group> group;
  {
    MutexLock lock(mu_);
    group = std::move(groups_.front());
    groups_.pop_front();
  }
  Requests wanted;
  wanted.reserve(group->members.size());
  for (Request& request : group->members) {
    if (request.awaited && !request.awaited()) {
      request.result = NotAwaited();
    } else {
      wanted.push_back(&request);
    }
  }
  if (!wanted.empty()) shared_ ? CommitShared(wanted) : CommitGroup(wanted);
  // The answers go out before the turn passes, so that quick callers make it into the next group.
  for (Request& request : group->members) {
    if (request.keys_expired != 0 && request.result.ok()) keys_expired_ += request.keys_expired;
    if (request.done) std::exchange(request.done, nullptr)(std::move(request.result));
  }
  if (group->committed) group->committed->set_value();
  MutexLock lock(mu_);
  queued_writes_ -= group->queued_writes;
  queued_bytes_ -= group->queued_bytes;
  PassTurn();
}

void RootWriter::PassTurn() {
  turn_taken_ = !groups_.empty();
  if (!turn_taken_) {
    if (stopped_) wake_.NotifyAll();
  } else if (Group& next = *groups_.front(); std::exchange(next.has_leader, true)) {
    next.turn->set_value();
  } else {
    thread_has_turn_ = true;
    wake_.NotifyAll();
  }
}

void RootWriter::RunWriterThread() {
  while (true) {
    {
      MutexLock lock(mu_);
      while (!std::exchange(thread_has_turn_, false)) {
        if (stopped_ && !turn_taken_) return;
        wake_.Wait(mu_);
      }
    }
    CommitNext();
  }
}

void RootWriter::Stop() {
  std::thread thread;
  {
    MutexLock lock(mu_);
    stopped_ = true;
    wake_.NotifyAll();
    while (!reverts_.empty()) wake_.Wait(mu_);
    thread = std::move(thread_);
  }
  if (thread.joinable()) thread.join();
}

void RootWriter::CommitGroup(const Requests& group) {
  size_t next = 0;
  const auto append_some = [&](Transaction& transaction) -> absl::Status {
    Database& database = transaction.database();
    // The first write after opening, or after a promote, starts a new epoch.
    if (const std::shared_ptr<const Lineage> lineage = database.lineage();
        lineage->epochs.empty() || lineage->epochs.back().id != epoch_) {
      QS_RETURN_IF_ERROR(
          database.SetLineage(lineage->Branch(database.index(), lineage->generation())));
      epoch_ = database.lineage()->epochs.back().id;
    }
    while (next < group.size() && !transaction.full()) {
      QS_RETURN_IF_ERROR(Append(transaction, *group[next], epoch_, nullptr));
      // Frees a large batch now, since RocksDB is about to make its own copy.
      if (!transaction.borrowing()) {
        group[next]->expanded.reset();
        group[next]->batch = NewBatch();
      }
      ++next;
    }
    return absl::OkStatus();
  };
  while (next < group.size()) {
    const size_t first = next;
    const absl::Status status = core_.db().Commit(append_some);
    if (status.ok()) continue;
    // Refused batches get this error too: their refusal may rest on a write that has now failed.
    for (size_t i = first; i < group.size(); ++i) group[i]->result = status;
    return;
  }
}

void RootWriter::CommitShared(const Requests& group) {
  std::vector<RequestId> request_ids;
  request_ids.reserve(group.size());
  for (const Request* request : group) request_ids.push_back(request->request_id);
  std::vector<absl::StatusOr<Index>> results =
      shared_->Commit(std::move(request_ids),
                      [&](size_t i, Transaction& transaction, uint64_t epoch,
                          std::string& entries) -> absl::StatusOr<Index> {
                        QS_RETURN_IF_ERROR(Append(transaction, *group[i], epoch, &entries));
                        return group[i]->result;
                      });
  QS_DCHECK(results.size() == group.size());
  for (size_t i = 0; i < group.size(); ++i) group[i]->result = std::move(results[i]);
}

absl::Status RootWriter::Append(Transaction& transaction, Request& request, uint64_t epoch,
                                std::string* entries) {
  absl::Status status;
  if (ReadsPrefixes(request.batch)) {
    status = ResolvePrefixes(transaction, request.batch, request.expanded);
  }
  BatchEffect effect(transaction, request.expanded ? *request.expanded : request.batch,
                     core_.runtime().Wall());
  transaction.BeginEntry();
  if (status.ok()) status = effect.CheckConditions();
  if (status.ok()) status = effect.FindChanges();
  if (IsRefusal(status)) {
    transaction.AbandonEntry();
    request.result = status;
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(status);
  QS_RETURN_IF_ERROR(effect.Log(epoch, entries));
  effect.Apply();
  if (request.batch.expired_by()) request.keys_expired = effect.count();
  request.result = transaction.head().index;
  return absl::OkStatus();
}

absl::StatusOr<Index> RootWriter::Revert(Index first, Index last, RequestId request_id,
                                         const RevertOptions& options) {
  // Another root may have acknowledged `last` a moment ago. If not, PlanRevert says so.
  if (shared_) core_.WaitFor(last, Deadline::After(absl::Seconds(1))).IgnoreError();
  PreparedBatch batch = NewBatch();
  absl::Status plan = PlanRevert(core_, first, last, options, batch);
  if (!plan.ok() && (request_id.nonce == 0 || shared_ == nullptr)) return plan;
  // Planning may have failed because an earlier try of this same revert has been committed.
  absl::StatusOr<Index> index =
      plan.ok() ? Write(std::move(batch), request_id) : shared_->Recall(request_id);
  if (absl::IsNotFound(index.status())) return plan;
  if (!absl::IsAborted(index.status())) return index;
  return Annotate(index.status(), fmt::format("a key has changed since index {}", last));
}

bool RootWriter::RevertAsync(Index first, Index last, RequestId request_id, RevertOptions options,
                             Done done, Awaited awaited) {
  {
    MutexLock lock(mu_);
    if (!stopped_) {
      if (reverts_.size() >= kMaxQueuedReverts) return false;
      reverts_.emplace_back([this, first, last, request_id, options = std::move(options),
                             done = std::move(done), awaited = std::move(awaited)] {
        if (awaited && !awaited()) return done(NotAwaited());
        done(Revert(first, last, request_id, options));
      });
      if (reverts_.size() == 1)
        core_.runtime().RunSoon(Pool::kBackground, [this] { RunReverts(); });
      return true;
    }
  }
  done(ClosedError());
  return true;
}

void RootWriter::RunReverts() {
  for (bool more = true; more;) {
    Task revert;
    {
      MutexLock lock(mu_);
      revert.swap(reverts_.front());
    }
    std::exchange(revert, nullptr)();
    MutexLock lock(mu_);
    reverts_.pop_front();
    more = !reverts_.empty();
    if (stopped_) wake_.NotifyAll();
  }
}

void RootWriter::Report(NodeStats& stats) {
  stats.keys_expired = keys_expired_;
  stats.encodes = encodes_;
  stats.encode_input_bytes = encode_input_bytes_;
  stats.encode_output_bytes = encode_output_bytes_;
}

}  // namespace qs::internal
