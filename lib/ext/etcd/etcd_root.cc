// EtcdRoot's own thread, which follows the log in etcd, starts it if there is none, and trims it.
// Writes are in etcd_commit.cc.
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
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kSyncPeriod = absl::Milliseconds(200);
constexpr absl::Duration kMaintenancePeriod = absl::Milliseconds(300);
constexpr absl::Duration kTrimPeriod = absl::Seconds(10);
constexpr absl::Duration kRequestIdLife = absl::Minutes(2);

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

}  // namespace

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

void EtcdRoot::Pause(absl::Duration pause) const {
  Waiter(core_.notifier()).SleepUntil(Deadline::After(pause));
}

std::string EtcdRoot::TrimmedAway() const {
  return fmt::format("etcd no longer holds index {}", core_.index() + 1);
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
    // Sync fails with ResourceExhausted while etcd is full, which is when freeing space matters
    // most.
    if (status.ok() || absl::IsResourceExhausted(status)) space_.Maintain();
    if (!status.ok()) {
      Pause(absl::IsUnavailable(status) ? kRetryPause : absl::Seconds(1));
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
                                            : TrimmedAway();
    {
      MutexLock lock(catch_up_mu_);
      in_step_ = false;
    }
    QS_RETURN_IF_ERROR(CopyFromPeer(core_, *etcd_log_, state, Self({}), options_.peer_security,
                                    absl::UnavailableError(reason),
                                    /*snapshot=*/diverged || index == 0));
    return absl::UnavailableError("catching up after a copy");
  }
  // A deposed root has all of its own log, but lacks the writes of the generation that replaced it.
  if (core_.deposed_by() == 0) core_.freshness().Advance(asked_at);
  // This is no `else`, since another thread may depose the root between these two lines.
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
  // If the endpoints belong to several etcd clusters, one of the others may hold the log already.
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
