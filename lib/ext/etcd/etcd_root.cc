#include "lib/ext/etcd/etcd_root.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lib/db/succession.h"
#include "lib/ext/etcd/etcd_client.h"
#include "lib/ext/etcd/refill.h"
#include "lib/replication/frame_applier.h"
#include "lib/storage/transaction.h"
#include "lib/util/check.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kSyncPeriod = absl::Milliseconds(200);
constexpr absl::Duration kRetryPause = absl::Milliseconds(50);
constexpr absl::Duration kMaintenancePeriod = absl::Milliseconds(300);
// An entry of the writer queue that is not renewed for this long is taken to be a dead root's.
constexpr absl::Duration kQueueEntryTimeout = absl::Milliseconds(1500);
constexpr int kQueueRenewals = 200;
constexpr absl::Duration kTrimPeriod = absl::Seconds(10);
constexpr absl::Duration kRequestIdLife = absl::Minutes(2);

void Pause(const Core& core, absl::Duration pause) {
  Waiter(core.notifier()).SleepUntil(Deadline::After(pause));
}

// Other machines cannot dial a wildcard.
std::string Dialable(const std::string& address) {
  if (!address.starts_with("0.0.0.0:") && !address.starts_with("[::]:")) return address;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data() + address.substr(address.rfind(':'));
}

// The furthest point that two roots hold. It is moved back for any other root that is at most
// `slack_bytes` behind the head, which spares that root a copy from a peer.
EtcdLog::Point TrimPoint(const EtcdLog::State& state, uint64_t slack_bytes) {
  EtcdLog::Point point = state.trimmed;
  for (size_t i = 1; i < state.roots.size(); ++i) {
    const EtcdLog::Point& held = state.roots[i].held;
    if (held.bytes < state.trimmed.bytes) break;
    if (i == 1 || state.head.bytes - held.bytes <= slack_bytes) point = held;
  }
  return point;
}

std::string TrimmedAway(const Core& core) {
  return fmt::format("etcd no longer holds index {}", core.index() + 1);
}

}  // namespace

// The state of one group commit, across its attempts.
struct EtcdRoot::Round {
  std::vector<RequestId> request_ids;
  std::vector<std::optional<absl::StatusOr<Index>>> outcomes;
  bool proposed = false;   // An attempt may have committed.
  bool contended = false;  // Another root got in first, so this one should join the writer queue.
  bool queued = false;
  EtcdLog::QueuedWriter ahead =
      {};  // The first in the queue, and since when it has looked like this.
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

EtcdRoot::EtcdRoot(Core& core, std::unique_ptr<EtcdLog> etcd_log, EtcdOptions options)
    : core_(core),
      etcd_log_(std::move(etcd_log)),
      options_(std::move(options)),
      space_(core, etcd_log_->client(), options_.compact) {}

void EtcdRoot::Start() {
  if (const auto database = core_.db().Current(); database.ok()) {
    const bool empty = core_.position().generation == 0;
    may_create_log_ =
        empty ? options_.create_database : (*database)->directory().marker().etcd == 0;
  }
  core_.topology().set_upstream({.error = "etcd has not answered yet"});
  etcd_log_->client().Discover(core_);
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "qs-etcd");
    Run();
  });
}

void EtcdRoot::Advertise(const std::string& address, const std::string& database) {
  MutexLock lock(mu_);
  // A second server on a socket is for this machine's own use.
  if (!address_.empty() && address.starts_with("unix:")) return;
  address_ = options_.advertise.empty() ? Dialable(address) : options_.advertise;
  database_ = database;
}

void EtcdRoot::Report(NodeStats& stats) {
  stats.lag_entries = std::max(head_index_.load(), stats.position.index) - stats.position.index;
  space_.Report(stats);
}

void EtcdRoot::Stop() {
  etcd_log_->client().Close();
  if (thread_.joinable()) thread_.join();
}

absl::Duration EtcdRoot::Silence() const {
  MutexLock lock(mu_);
  return heard_at_.elapsed();
}

// An etcd that reaches its quota refuses even the trims, until its operator steps in.
uint64_t EtcdRoot::LogLimit() const {
  const uint64_t quota = space_.quota_bytes();
  return quota == 0 ? options_.max_log_bytes : std::min(options_.max_log_bytes, quota / 4);
}

absl::Status EtcdRoot::CheckInStep() const {
  if (in_step_) return absl::OkStatus();
  return absl::UnavailableError("this root is not in step with etcd: " +
                                core_.topology().upstream().error);
}

absl::Status EtcdRoot::RecordDeposal() {
  const uint64_t later = core_.deposed_by();
  if (later == 0) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const State state, etcd_log_->Read());
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  const bool news = state.lineage && state.lineage->database == database->lineage()->database &&
                    later > std::max(state.deposed_by, state.lineage->generation());
  return news ? etcd_log_->MarkDeposed(state, later) : absl::OkStatus();
}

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
    Pause(core_, kRetryPause);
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
  if (result == CatchUpResult::kNeedsCopy) return absl::UnavailableError(TrimmedAway(core_));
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

absl::StatusOr<EtcdRoot::CatchUpResult> EtcdRoot::CatchUp(const State& state) {
  MutexLock lock(catch_up_mu_);
  QS_RETURN_IF_ERROR(CheckInStep());
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  if (state.lineage != *database->lineage()) {
    return absl::UnavailableError("etcd no longer holds this root's log");
  }
  // The roots are deposed together, whichever of them was told.
  if (const uint64_t later = core_.deposed_by();
      later > std::max(state.deposed_by, state.lineage->generation())) {
    QS_RETURN_IF_ERROR(etcd_log_->MarkDeposed(state, later));
  } else if (later < state.deposed_by) {
    QS_RETURN_IF_ERROR(NoteGeneration(core_, state.lineage->database, state.deposed_by, "etcd"));
  }
  if (state.behind) {
    return absl::FailedPreconditionError(
        "etcd has lost writes that another root holds, as after it was restored from a backup; "
        "promote the root with the highest index");
  }
  if (core_.index() < state.head.index) {
    // The round that is missing may be this root's own, on its way to the disk.
    core_.db().AwaitCommit();
  }
  for (Index index = 0; (index = core_.index()) < state.head.index;) {
    const absl::StatusOr<std::string> entries = etcd_log_->ReadLog(state, index);
    if (absl::IsOutOfRange(entries.status())) return CatchUpResult::kNeedsCopy;
    QS_RETURN_IF_ERROR(entries.status());
    QS_RETURN_IF_ERROR(ApplyEntries(core_, *entries));
  }
  if (const Head head = database->head();
      head.index == state.head.index && head.hash != state.head.hash) {
    return absl::FailedPreconditionError(
        fmt::format("forked history: etcd has another hash at index {}", head.index));
  }
  return CatchUpResult::kCaughtUp;
}

void EtcdRoot::Run() {
  for (std::string failure = "starting"; !core_.closed();) {
    const absl::Status status = Sync();
    if (core_.closed()) return;
    core_.topology().set_upstream(
        {status.ok() ? "etcd at " + etcd_log_->client().endpoint() : "", Message(status)});
    // Each member words an outage differently, so all outages count as one for the log.
    const std::string kind = absl::IsUnavailable(status) ? "outage" : Message(status);
    if (std::exchange(failure, kind) != kind) {
      core_.Log(status.ok()                   ? LogLevel::kInfo
                : absl::IsUnavailable(status) ? LogLevel::kWarning
                                              : LogLevel::kError,
                status.ok() ? "in step with etcd" : "cannot follow etcd: " + Message(status));
    }
    // A name may list a member of another cluster, which answers but lacks this root's log.
    if (absl::IsFailedPrecondition(status)) etcd_log_->client().MoveOn();
    // A full etcd refuses some of Sync's calls, and then its room matters most.
    if (status.ok() || absl::IsResourceExhausted(status)) space_.Maintain();
    if (!status.ok()) {
      Pause(core_, absl::IsUnavailable(status) ? kRetryPause : absl::Seconds(1));
    } else if (!etcd_log_->AwaitRound(Deadline::After(kSyncPeriod))) {
      core_.notifier().RequestHeartbeat();
    }
  }
}

absl::Status EtcdRoot::Sync() {
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core_.db().Current());
  // Read before etcd's head, so that a lower head proves that etcd has lost writes.
  const Index index = database->index();
  const absl::Duration asked_at = core_.runtime().Uptime();
  QS_ASSIGN_OR_RETURN(const State state, etcd_log_->Read());
  head_index_ = state.head.index;
  head_time_ = state.head.logical_time();
  {
    MutexLock lock(mu_);
    heard_at_ = Deadline::Now();
  }
  const absl::Status damage = core_.db().damage();
  if (!state.lineage) {
    if (!damage.ok()) return NoLog(", and this root cannot start one: " + Message(damage));
    QS_RETURN_IF_ERROR(CreateLog(*database));
    return Sync();
  }

  const std::shared_ptr<const Lineage> ours = database->lineage();
  const absl::StatusOr<SyncAction> action =
      CompareHistories({*ours, index}, {*state.lineage, state.head.index}, /*parent_is_root=*/true);
  if (!action.ok()) in_step_ = false;
  // The loss is recorded in etcd, or a root that never had those writes would reuse their indexes.
  if (*ours == *state.lineage && index > state.head.index && !state.behind) {
    QS_RETURN_IF_ERROR(etcd_log_->MarkBehind(state));
  }
  QS_RETURN_IF_ERROR(Annotate(action.status(), "etcd prefix " + Quote(options_.prefix)));
  if (name_ == 0) {
    QS_ASSIGN_OR_RETURN(name_, BindToEtcd(core_));
  }
  may_create_log_ = false;
  const bool diverged = (*action == SyncAction::kResync && ours->database != 0) || !damage.ok();
  if (!diverged && *ours != *state.lineage) {
    QS_RETURN_IF_ERROR(core_.db().Commit([&](Transaction& transaction) {
      return transaction.database().SetLineage(*state.lineage);
    }));
  }
  database.reset();  // A snapshot may replace it.

  in_step_ = !diverged;
  QS_ASSIGN_OR_RETURN(const CatchUpResult result,
                      diverged ? CatchUpResult::kNeedsCopy : CatchUp(state));
  if (result == CatchUpResult::kNeedsCopy) {
    const std::string reason = !damage.ok() ? Message(damage)
                               : diverged   ? "this root has writes that etcd's generation lacks"
                                            : TrimmedAway(core_);
    {
      MutexLock lock(catch_up_mu_);
      in_step_ = false;
    }
    QS_RETURN_IF_ERROR(CopyFromPeer(core_, *etcd_log_, state, Self({}), options_.peer_security,
                                    absl::UnavailableError(reason),
                                    /*snapshot=*/diverged || index == 0));
    return absl::UnavailableError("catching up after a copy");
  }
  // To have all of a replaced generation's log is not to be fresh.
  if (core_.deposed_by() == 0) core_.freshness().Advance(asked_at);
  if (core_.deposed_by() != 0) core_.freshness().Reset();
  QS_RETURN_IF_ERROR(core_.db().MarkReady());
  return Maintain(state);
}

absl::Status EtcdRoot::NoLog(const std::string& more) const {
  return absl::FailedPreconditionError("etcd holds no log under " + Quote(options_.prefix) + more);
}

// A root that has been on etcd cannot know that it has the last write, so it never starts a log.
// The exception is a root that was bound to etcd but died before it could start the log. That one
// announced itself in etcd beforehand, and finds the announcement when it restarts.
absl::Status EtcdRoot::CreateLog(const Database& database) {
  Lineage lineage = *database.lineage();
  const Head head = database.head();
  const EtcdLog::Point start{head.index, head.hash};
  if (!may_create_log_ && lineage.database == 0) {
    return NoLog(
        ", and this root holds no database; correct the endpoints and prefix or, to start a new "
        "database, give one root a new directory made by `qs init`, or set "
        "EtcdOptions::create_database");
  }
  if (!may_create_log_) {
    QS_ASSIGN_OR_RETURN(may_create_log_, etcd_log_->IsAnnounced(lineage, start));
  }
  if (!may_create_log_) {
    return NoLog(
        ", although this root has been on etcd; correct the endpoints and prefix or, if etcd has "
        "lost its data, promote the root with the highest index");
  }
  // The log may be in another of the clusters.
  QS_RETURN_IF_ERROR(etcd_log_->client().CheckOneCluster());
  QS_RETURN_IF_ERROR(etcd_log_->Announce(lineage, start));
  QS_ASSIGN_OR_RETURN(name_, BindToEtcd(core_));
  if (lineage.database == 0) lineage.database = core_.runtime().RandomId();
  return etcd_log_->CreateLog(lineage.Branch(head.index, lineage.generation()), start);
}

EtcdLog::Root EtcdRoot::Self(const EtcdLog::Point& held) const {
  MutexLock lock(mu_);
  return {name_, held, address_, database_};
}

// Reports this root's progress and trims the log. The node must durably hold it up to the head.
absl::Status EtcdRoot::Maintain(const State& state) {
  if (!maintain_at_.passed()) return absl::OkStatus();
  maintain_at_ = Deadline::After(kMaintenancePeriod);
  // The renewals are limited, so that a writer that is stuck does not hold up the other roots.
  if (queue_renewals_ > 0) {
    --queue_renewals_;
    QS_RETURN_IF_ERROR(etcd_log_->RenewQueueEntry(core_.id()));
  }
  const EtcdLog::Root self = Self(state.head);
  if (std::ranges::count(state.roots, self) == 0)
    QS_RETURN_IF_ERROR(etcd_log_->Report(state, self));

  const absl::Duration now = core_.runtime().Uptime();
  past_times_.emplace_back(now, state.head.logical_time());
  for (; past_times_.front().first + kRequestIdLife < now; past_times_.pop_front()) {
    expired_ = past_times_.front().second;
  }
  // A compaction makes etcd read all that it holds, so trims are few and large.
  const EtcdLog::Point point = TrimPoint(state, LogLimit() / 4);
  const uint64_t bytes = point.bytes - state.trimmed.bytes;
  const bool something = bytes > 0 || expired_ > state.oldest_request;
  if (bytes > LogLimit() / 16 || (something && trim_at_.passed())) {
    trim_at_ = Deadline::After(kTrimPeriod);
    QS_ASSIGN_OR_RETURN(const int64_t revision,
                        etcd_log_->Trim(state, point, std::max(expired_, state.oldest_request)));
    if (revision != 0) space_.NoteTrim(revision);
  }
  return absl::OkStatus();
}

}  // namespace qs::internal
