// How an EtcdRoot commits a group of writes to the log in etcd, on the thread of their writer.
#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/ext/etcd/etcd_root.h"
#include "lib/storage/transaction.h"
#include "lib/util/check.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// An entry of the writer queue that is not renewed for this long is taken to be a dead root's.
constexpr absl::Duration kQueueEntryTimeout = absl::Milliseconds(1500);
constexpr int kQueueRenewals = 200;

}  // namespace

// The state of one group commit, across its attempts.
struct EtcdRoot::Round {
  std::vector<RequestId> request_ids;
  std::vector<std::optional<absl::StatusOr<Index>>> outcomes;
  bool proposed = false;   // An attempt may have committed.
  bool contended = false;  // Another root got in first, so this one should join the writer queue.
  bool queued = false;
  // The first entry of the writer queue, and since when it has not been renewed.
  EtcdLog::QueuedWriter ahead = {};
  Deadline ahead_since = Deadline::Now();

  // Returns whether every write has its outcome now.
  bool Settle(const EtcdLog::WriteOutcomes& recorded) {
    for (size_t i = 0; i < request_ids.size(); ++i) {
      if (const auto it = recorded.find(request_ids[i]); it != recorded.end())
        outcomes[i] = it->second;
    }
    return settled();
  }
  bool settled() const {
    return std::ranges::all_of(outcomes, [](const auto& outcome) { return outcome.has_value(); });
  }
};

absl::StatusOr<RequestId> EtcdRoot::NewRequestId() {
  QS_RETURN_IF_ERROR(CheckInStep());
  if (const std::string error = core_.topology().upstream().error; !error.empty()) {
    return absl::UnavailableError("this root cannot write: " + error);
  }
  return RequestId{core_.runtime().RandomId(), head_time_};
}

absl::StatusOr<Index> EtcdRoot::Recall(RequestId request_id) {
  QS_ASSIGN_OR_RETURN(const State state, etcd_log_->Read({request_id}));
  const auto found = state.outcomes.find(request_id);
  return found != state.outcomes.end() ? found->second : absl::NotFoundError("no receipt");
}

std::vector<absl::StatusOr<Index>> EtcdRoot::Commit(std::vector<RequestId> request_ids,
                                                    Append append) {
  QS_DCHECK(request_ids.size() <= kMaxWrites);
  Round round{std::move(request_ids), {}};
  round.outcomes.resize(round.request_ids.size());
  absl::Status status;
  // Waiting in the writer queue is not failing, so the timeout starts at the first error.
  for (Deadline give_up = Deadline::Never(); !round.settled();) {
    status = core_.closed() ? ClosedError() : Attempt(round, append);
    if (status.ok()) continue;
    // This root's storage mends itself, and until then another root can take the write.
    if (absl::IsInternal(status) || (absl::IsDataLoss(status) && !core_.db().damage().ok())) {
      status = absl::UnavailableError(status.message());
    }
    if (!absl::IsUnavailable(status) && !absl::IsResourceExhausted(status)) break;
    // The timeout also counts from etcd's last answer. Otherwise each round that has waited behind
    // a failed one would wait for the whole timeout again.
    if (absl::IsUnavailable(status) && in_step_ && Silence() >= options_.timeout) {
      status = Annotate(status, "etcd has no quorum, or cannot be reached");
      break;
    }
    if (absl::IsResourceExhausted(status) && !out_of_space_until_.passed()) break;
    give_up = std::min(give_up, Deadline::After(options_.timeout));
    if (give_up.passed()) break;
    Pause(kRetryPause);
  }
  out_of_space_until_ =
      absl::IsResourceExhausted(status) ? Deadline::After(options_.timeout) : Deadline::Now();
  queue_renewals_ = 0;
  if (round.queued && status.ok()) etcd_log_->LeaveQueue(core_.id()).IgnoreError();

  // FailedPrecondition would promise the writer that nothing was written, which is not known here.
  if (absl::IsFailedPrecondition(status)) status = absl::UnavailableError(status.message());
  status = Annotate(status, round.proposed ? "the write may have committed" : "cannot write");
  std::vector<absl::StatusOr<Index>> results;
  results.reserve(round.outcomes.size());
  for (std::optional<absl::StatusOr<Index>>& outcome : round.outcomes) {
    results.push_back(outcome ? *std::move(outcome) : status);
  }
  return results;
}

absl::Status EtcdRoot::Attempt(Round& round, Append append) {
  QS_RETURN_IF_ERROR(CheckInStep());
  const bool join = round.contended && !round.queued;
  QS_ASSIGN_OR_RETURN(const State state, etcd_log_->Read(round.request_ids, join ? core_.id() : 0));
  round.queued = std::ranges::count(state.writer_queue, core_.id(), &EtcdLog::QueuedWriter::id) > 0;
  queue_renewals_ = round.queued ? kQueueRenewals : 0;

  QS_ASSIGN_OR_RETURN(const CatchUpResult result, CatchUp(state));
  if (result == CatchUpResult::kNeedsCopy) return absl::UnavailableError(TrimmedAway());
  for (size_t i = 0; i < round.request_ids.size(); ++i) {
    RequestId& request_id = round.request_ids[i];
    // Every write gets a request id, so that its outcome can be looked up if etcd's reply is lost.
    if (request_id.nonce == 0) request_id = {core_.runtime().RandomId(), state.head.logical_time()};
    // A request id ahead of the head was issued by an earlier log. Its outcome would never be
    // trimmed.
    const bool valid =
        request_id.after >= state.oldest_request && request_id.after <= state.head.logical_time();
    if (round.outcomes[i] || valid) continue;
    round.outcomes[i] = absl::OutOfRangeError(
        "the write's ticket has expired; an earlier try with it may have committed");
  }
  if (round.Settle(state.outcomes)) return absl::OkStatus();
  QS_RETURN_IF_ERROR(core_.CheckLeads());

  if (const uint64_t bytes = state.head.bytes - state.trimmed.bytes; bytes > LogLimit()) {
    return absl::ResourceExhaustedError(fmt::format(
        "etcd holds {} bytes of the log, above max_log_bytes or a quarter of its quota, and is "
        "trimmed only of what two roots hold; start another root",
        bytes));
  }
  if (!state.writer_queue.empty() && state.writer_queue.front().id != core_.id()) {
    round.contended = true;
    return round.queued ? WaitInQueue(round, state.writer_queue.front()) : absl::OkStatus();
  }
  return Propose(round, state, append);
}

absl::Status EtcdRoot::WaitInQueue(Round& round, const EtcdLog::QueuedWriter& ahead) {
  if (std::exchange(round.ahead, ahead) != ahead) round.ahead_since = Deadline::Now();
  if (round.ahead_since.elapsed() > kQueueEntryTimeout) return etcd_log_->LeaveQueue(ahead.id);
  const uint64_t changes = core_.notifier().changes();
  Waiter(core_.notifier(), CommitNotifier::kChange)
      .Await([&] { return core_.notifier().changes() != changes; },
             Deadline::After(absl::Milliseconds(10)));
  return absl::OkStatus();
}

// The round is committed to etcd under the local commit lock, so that the data cannot change after
// the writes' conditions have been checked against it.
absl::Status EtcdRoot::Propose(Round& round, const State& state, Append append) {
  bool lost = false;
  EtcdLog::WriteOutcomes recorded;
  absl::Status status = core_.db().Commit([&](Transaction& transaction) -> absl::Status {
    const Head& head = transaction.head();
    lost = head.index != state.head.index;
    if (lost) return absl::OkStatus();
    std::string entries;
    for (size_t i = 0; i < round.request_ids.size(); ++i) {
      if (round.outcomes[i] || recorded.contains(round.request_ids[i])) continue;
      if (transaction.full()) break;  // The rest go in the next round.
      absl::StatusOr<Index> outcome =
          append(i, transaction, state.lineage->epochs.back().id, entries);
      if (!IsRefusal(outcome.status())) QS_RETURN_IF_ERROR(outcome.status());
      // A refusal is recorded too. Otherwise a delayed copy of the refused write could still
      // commit.
      recorded[round.request_ids[i]] = std::move(outcome);
    }
    const absl::StatusOr<bool> won =
        etcd_log_->Append(state, entries, head.index, head.hash, recorded, core_.id());
    lost = won.ok() && !*won;
    round.proposed |= !lost;
    return lost ? absl::AbortedError("another root was first") : won.status();
  });
  round.contended |= lost;
  if (lost) return absl::OkStatus();
  QS_RETURN_IF_ERROR(status);
  round.queued = false;
  round.Settle(recorded);
  return status;
}

}  // namespace qs::internal
