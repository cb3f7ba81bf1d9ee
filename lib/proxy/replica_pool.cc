#include "lib/proxy/replica_pool.h"

#include <algorithm>
#include <map>
#include <utility>

#include "lib/replication/peer_prober.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

struct ReplicaPool::Call {
  ReplicaPoolState::Call state;
  Deadline deadline;
  OnDone done;
  std::map<uint64_t, Link::Cancel> in_flight = {};  // By member id.
  TimerId timer = {};
};

ReplicaPool::ReplicaPool(const Core& core, std::unique_ptr<PeerSet> replicas,
                         std::unique_ptr<PeerSet> relays)
    : core_(core),
      replicas_(std::move(replicas)),
      relays_(std::move(relays)),
      state_(core.runtime().RandomId()),
      probing_(core.runtime(), absl::Seconds(1), [this] { Probe(); }) {}

void ReplicaPool::Start() {
  for (PeerSet* set : {replicas_.get(), relays_.get()}) {
    set->Start(core_, [this] {
      {
        MutexLock lock(mu_);
        state_.SetPeers(*replicas_->peers(), *relays_->peers());
      }
      probing_.Request();
    });
  }
}

void ReplicaPool::Stop() {
  probing_.Stop();
  guard_.Close();
  replicas_->Close();
  relays_->Close();
}

uint64_t ReplicaPool::RelayFor(std::string_view key) const {
  MutexLock lock(mu_);
  return state_.RelayFor(key);
}

void ReplicaPool::Fetch(FetchCall fetch, uint64_t relay, absl::Duration timeout, OnDone done) {
  const absl::Duration now = started_.elapsed();
  const auto call = std::make_shared<Call>(
      Call{{std::move(fetch), now + timeout}, Deadline::After(timeout), std::move(done)});
  MutexLock lock(mu_);
  const ReplicaPoolState::Actions actions = state_.Start(call->state, relay, started_.elapsed());
  if (actions.ask == nullptr) {
    call->state.fetch.NoteFailure(absl::UnavailableError(
        replicas_->configured() ? replicas_->last_error() : "this proxy has no replicas"));
  }
  Perform(call, actions);
}

bool ReplicaPool::Perform(const CallPointer& call, const ReplicaPoolState::Actions& actions) {
  if (const MemberPointer& member = actions.ask; member != nullptr) {
    v1::FetchRequest request;
    std::vector<size_t> asked = call->state.fetch.FillRequest(member->health.relay, request);
    const auto on_reply = [this, call, weak = std::weak_ptr(member), id = member->id,
                           asked = std::move(asked)](absl::StatusOr<v1::FetchReply> reply) {
      // A member that has been delisted since is judged for this call alone.
      const MemberPointer listed = weak.lock();
      Member delisted{.peer = nullptr, .id = id, .fetches_in_flight = 1};
      Handle(call, [&](ReplicaPoolState& state, absl::Duration now) {
        call->in_flight.erase(id);
        return state.OnReply(call->state, listed ? *listed : delisted, asked, reply, now);
      });
    };
    call->in_flight[member->id] =
        member->peer->link->Fetch(request, call->deadline, guard_.Wrap(on_reply));
  }
  if (actions.timer || actions.finish) core_.runtime().CancelTimer(call->timer);
  if (actions.timer) {
    const auto on_timer = [this, call] {
      Handle(call, [&](auto& state, auto now) { return state.OnTimer(call->state, now); });
    };
    call->timer = core_.runtime().RunAt(Deadline::After(*actions.timer), guard_.Wrap(on_timer));
  }
  return actions.finish;
}

void ReplicaPool::Handle(const CallPointer& call, Event event) {
  std::map<uint64_t, Link::Cancel> losers;
  {
    MutexLock lock(mu_);
    if (!Perform(call, event(state_, started_.elapsed()))) return;
    losers.swap(call->in_flight);
  }
  std::exchange(call->done, nullptr)(call->state.fetch.TakeResults());
  for (const auto& [id, cancel] : losers) cancel();
}

void ReplicaPool::ProbeOne(const MemberPointer& member, v1::FetchRequest request,
                           std::function<void(Member&, const v1::FetchReply&)> answered) {
  request.set_to_relay(member->health.relay);
  ++member->probes_in_flight;
  // A node that names no database may be answered by a replica of another, whose index is no use.
  const auto note = [this, weak = std::weak_ptr(member), same_database = request.database() != 0,
                     answered = std::move(answered)](const auto& reply, const ProbeTiming& timing) {
    const MemberPointer probed = weak.lock();
    if (probed == nullptr) return;
    MutexLock lock(mu_);
    --probed->probes_in_flight;
    ReplicaPoolState::OnProbed(*probed, reply.status(), timing.round_trip, started_.elapsed());
    if (!reply.ok()) return;
    if (same_database) probed->health.index = reply->index();
    answered(*probed, *reply);
  };
  SendProbe(core_, guard_, *member->peer->link, request, note);
}

void ReplicaPool::Probe(const std::shared_ptr<void>& done) {
  MutexLock lock(mu_);
  for (const MemberPointer& member : state_.DueForProbe(/*all=*/done != nullptr)) {
    ProbeOne(member, NewProbe(core_), [done](const auto&... /*ignored*/) {});
  }
}

void ReplicaPool::AskRecentMisses(const OnMissed& missed) {
  MutexLock lock(mu_);
  for (const MemberPointer& member : state_.members()) {
    if (!member->health.relay || !member->health.healthy || member->probes_in_flight > 0) continue;
    v1::FetchRequest request = NewProbe(core_);
    request.set_missed_after(member->misses_seen);
    ProbeOne(member, request, [missed](Member& relay, const v1::FetchReply& reply) {
      relay.misses_seen = reply.missed_count();
      missed({reply.missed_keys().begin(), reply.missed_keys().end()});
    });
  }
}

Index ReplicaPool::newest_index() const {
  MutexLock lock(mu_);
  Index newest = 0;
  for (const MemberPointer& member : state_.members()) {
    if (!member->health.relay) newest = std::max(newest, member->health.index);
  }
  return newest;
}

void ReplicaPool::Report(NodeStats& stats) const {
  MutexLock lock(mu_);
  state_.Report(stats);
}

}  // namespace qs::internal
