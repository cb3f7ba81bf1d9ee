#include "lib/replication/follower.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "lib/db/succession.h"
#include "lib/replication/last_parent.h"
#include "lib/util/check.h"
#include "lib/util/status.h"

namespace qs::internal {

Follower::Follower(Core& core, std::unique_ptr<PeerSet> upstreams, FollowOptions options,
                   std::optional<Window> window)
    : core_(core),
      upstreams_(std::move(upstreams)),
      options_(options),
      prober_(core, *upstreams_),
      state_(core.id(), replica_, options),
      ticker_(core.runtime(), absl::Seconds(1), [this] { Tick(); }) {
  QS_DCHECK(window.has_value() != replica_);
  request_.set_follower(core.id());
  if (!window) return;
  request_.set_window_micros(absl::ToInt64Microseconds(window->age));
  request_.set_window_bytes(window->bytes);
}

void Follower::Start() {
  if (!upstreams_->configured())
    return core_.topology().set_upstream({.error = "it has no upstreams"});
  upstreams_->Start(core_, [this] { RetryNow(); });
  retry_now_ = false;
  started_ = Deadline::Now();
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "qs-follower");
    Run();
  });
}

absl::Status Follower::Promote(uint64_t min_generation) {
  absl::Status status;
  {
    MutexLock lock(frame_mu_);
    status = PromoteCore(core_, min_generation);
  }
  if (core_.role() != Role::kRoot) return status;
  RetryNow();
  Stop();
  parent_index_ = 0;
  core_.topology().set_upstream({});
  return status;
}

void Follower::Stop() {
  MutexLock lock(stop_mu_);
  ticker_.Stop();
  upstreams_->Close();
  if (thread_.joinable()) thread_.join();
  prober_.Stop();
}

void Follower::RetryNow() {
  retry_now_ = true;
  waiter_.Wake();
}

uint64_t Follower::Lag() const {
  const Index index = core_.index();
  return std::max(parent_index_.load(), index) - index;
}

void Follower::Report(NodeStats& stats) {
  stats.lag_entries = Lag();
  stats.replicated_bytes = received_bytes_;
}

void Follower::Describe(TreeNode& self) const {
  self.lag_entries = Lag();
  MutexLock lock(mu_);
  if (state_.parent()) self.round_trip = prober_.Recall(state_.parent()).probe.round_trip;
}

void Follower::Run() {
  // How long a choice waits for probes. A peer that answers later can still be moved to.
  constexpr absl::Duration kProbeWait = absl::Milliseconds(300);
  const auto discovered = [](const Candidate& other) { return other.peer->listing.discovered; };
  const auto wants_probes = [&] {
    MutexLock lock(mu_);
    return state_.WantsProbes() && std::ranges::any_of(prober_.candidates(), discovered);
  };
  while (!Finished()) {
    // The first probe of a peer includes connecting to it, so only the second measures the link.
    for (int round = 0; round < 2 && wants_probes(); ++round) {
      prober_.Probe(nullptr, /*other_sites=*/true);
      prober_.AwaitAnswers(Deadline::After(kProbeWait));
    }
    std::optional<FollowerState::Attempt> attempt;
    absl::Duration pause;
    {
      const std::vector<Candidate> candidates = prober_.candidates();
      MutexLock lock(mu_);
      attempt = state_.Choose(candidates, started_.elapsed());
      if (!attempt) pause = state_.EndRound(candidates, core_.runtime().RandomId());
    }
    if (attempt) {
      pause = Try(*attempt);
    } else {
      PublishFailures(core_.topology().upstream().code);
    }
    waiter_.Await([this] { return retry_now_.load(); }, Deadline::After(pause));
    // A RetryNow during the round's last attempt must also end the pause between rounds.
    if (!attempt) retry_now_ = false;
  }
}

absl::Duration Follower::Try(const FollowerState::Attempt& attempt) {
  using Next = FollowerState::EndActions::Next;
  retry_now_ = false;
  cycle_.clear();
  const Peer& upstream = *attempt.upstream;
  const Position position = core_.position();
  v1::FollowRequest request = request_;
  request.set_snapshot(position.generation == 0 || position.damaged);
  if (attempt.bounded) request.set_max_children(options_.max_children);
  absl::Status status;
  FollowerState::EndActions actions;
  while (true) {
    request.set_after(core_.index());
    upstream.link->Connect(Deadline::After(options_.silence_timeout));
    Resync resync = Resync::kNotNeeded;
    {
      StreamPump pump(core_, *upstream.link, request,
                      {upstream.address(), options_.silence_timeout});
      status = Follow(pump, attempt.upstream);
      resync = pump.resync();
    }
    // The stream may have ended because a commit found the damage.
    if (resync == Resync::kNotNeeded && !position.damaged && !core_.db().damage().ok()) {
      resync = Resync::kDamaged;
    }
    {
      MutexLock lock(mu_);
      actions = state_.OnStreamEnd(status, resync, prober_.candidates(), started_.elapsed(),
                                   core_.runtime().RandomId());
    }
    if (actions.next != Next::kResync) break;
    core_.Log(LogLevel::kWarning,
              Message(Annotate(status, "resyncing from " + upstream.address())));
    request.set_snapshot(true);
  }
  if (Finished() || actions.next == Next::kChoose) return absl::ZeroDuration();
  if (actions.new_failure) {
    // An outage passes by itself, whereas a refusal needs an operator.
    core_.Log(absl::IsUnavailable(status) ? LogLevel::kWarning : LogLevel::kError,
              "cannot follow " + Message(Annotate(status, upstream.address())));
  }
  PublishFailures(status.code());
  if (actions.penalize) prober_.Penalize(attempt.upstream);
  return actions.pause;
}

absl::Status Follower::Follow(StreamPump& pump, const std::shared_ptr<Peer>& upstream) {
  const v1::Frame& frame = pump.frame();
  const std::string& address = upstream->address();
  for (FollowerState::FrameActions actions; !actions.leave;) {
    QS_RETURN_IF_ERROR(pump.Receive());
    received_bytes_ += frame.ByteSizeLong();
    const Index before = core_.index();
    if (const auto self = std::ranges::find(frame.path(), core_.id()); self != frame.path().end()) {
      cycle_.assign(self + 1, frame.path().end());
    }
    {
      MutexLock lock(frame_mu_);
      if (Finished()) return ClosedError();
      QS_RETURN_IF_ERROR(pump.Apply(prober_.ClockOf(upstream)));
    }
    if (!pump.applier().copying()) {
      if (replica_ && !upstream->link->IsLastResort() &&
          std::exchange(remembered_parent_, address) != address) {
        RememberParent(core_, upstream->listing.endpoint);
      }
      const absl::Status damage = core_.db().damage();
      if (!damage.ok()) return pump.RequireSnapshot(Resync::kDamaged, damage);
    }
    parent_index_ = frame.index();
    {
      MutexLock lock(mu_);
      QS_ASSIGN_OR_RETURN(
          actions, state_.OnFrame(frame, {core_.index() != before, pump.applier().caught_up()},
                                  [this] { return prober_.candidates(); }));
    }
    if (actions.attached) {
      core_.Log(LogLevel::kInfo, "following " + address);
      ticker_.Request();
    }
    if (actions.new_ancestors) {
      core_.topology().set_upstream({address, "", {frame.path().begin(), frame.path().end()}});
    }
    // Passing a heartbeat on at once keeps the nodes below as fresh as this one.
    if (frame.body_case() == v1::Frame::BODY_NOT_SET) core_.notifier().RequestHeartbeat();
  }
  return absl::OkStatus();
}

void Follower::PublishFailures(absl::StatusCode code) {
  constexpr size_t kMostReported = 8;
  std::vector<std::string> reasons = {upstreams_->last_error()};
  {
    MutexLock lock(mu_);
    for (const auto& [address, reason] : state_.failures()) reasons.push_back(reason);
  }
  std::erase(reasons, "");
  if (reasons.empty()) reasons.emplace_back("no upstream can be its parent");
  reasons.resize(std::min(reasons.size(), kMostReported));
  core_.topology().set_upstream(
      {.error = absl::StrJoin(reasons, "; "), .ancestors = cycle_, .code = code});
}

void Follower::Tick() {
  const std::vector<Candidate> candidates = prober_.candidates();
  const Position position = core_.position();
  std::shared_ptr<Peer> parent;
  bool other_sites = false;
  {
    MutexLock lock(mu_);
    parent = state_.parent();
    if (parent == nullptr) return;
    other_sites =
        state_.OnTick(prober_.Recall(parent), candidates, position.generation, position.age);
  }
  ReportClashes(candidates);
  prober_.Probe(parent, other_sites);
}

void Follower::ReportClashes(const std::vector<Candidate>& candidates) {
  const auto database = core_.db().Current();
  if (!database.ok()) return;
  const std::shared_ptr<const Lineage> ours = (*database)->lineage();
  for (const auto& [peer, probe] : candidates) {
    if (probe.status.ok() && probe.generation > 1 && probe.generation == ours->generation() &&
        probe.generation_id != ours->generation_id() &&
        reported_clashes_.insert(probe.generation_id).second) {
      core_.Log(LogLevel::kError, fmt::format("cannot follow {}: {}", peer->address(),
                                              DescribeClash(probe.generation)));
    }
  }
}

}  // namespace qs::internal
