#include "lib/proxy/replica_pool.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "lib/db/core.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

using Outcome = FetchCall::Outcome;

constexpr absl::Duration kProbeTimeout = absl::Seconds(2);
constexpr absl::Duration kShortestHedge = absl::Milliseconds(10);
// A relay may be waiting for a replica itself, and going round it would fetch the value twice.
constexpr absl::Duration kShortestRelayHedge = absl::Milliseconds(250);
// Rounds of all replicas before an outage is reported. Together they take about a quarter second,
// enough to reconnect to a replica that has just restarted.
constexpr int kRoundsInOutage = 6;

absl::Duration Doubling(absl::Duration first, int times, absl::Duration most) {
  return std::min(first * (int64_t{1} << std::min(times, 20)), most);
}

void Average(absl::Duration& average, absl::Duration sample) {
  average = average == absl::ZeroDuration() ? sample : average + (sample - average) / 8;
}

}  // namespace

struct ReplicaPool::Member {
  void SetAside(const absl::Status& why) {
    ++health.errors;
    health.last_error = Message(why);
    health.healthy = false;
    aside_until = Deadline::After(Doubling(absl::Milliseconds(50), strikes++, absl::Seconds(2)));
  }

  std::shared_ptr<Peer> peer;
  uint64_t name = 0;  // The hash of its address.
  ReplicaHealth health = {};
  int outstanding = 0;
  int strikes = 0;  // Failures in a row.
  Deadline aside_until = Deadline::Now();
  int probes = 0;  // Unanswered.
  std::optional<uint64_t> missed_count = {};
};

struct ReplicaPool::Call {
  struct Attempt {
    Deadline started = Deadline::Now();
    Link::Cancel cancel = nullptr;
    std::optional<Outcome> outcome = {};  // None while it is awaited.
  };

  bool Has(std::optional<Outcome> outcome) const {
    return std::ranges::any_of(attempts,
                               [&](const auto& a) { return a.second.outcome == outcome; });
  }
  bool awaiting() const { return Has(std::nullopt); }

  FetchCall fetch;
  Deadline deadline;
  OnDone done;
  std::map<uint64_t, Attempt> attempts = {};  // In this round, by member name.
  int round = 0;
  TimerId timer = {};
  bool finished = false;
};

ReplicaPool::ReplicaPool(const Core& core, std::unique_ptr<PeerSet> replicas,
                         std::unique_ptr<PeerSet> relays)
    : core_(core),
      replicas_(std::move(replicas)),
      relays_(std::move(relays)),
      turn_(core_.runtime().RandomId() % 1024),
      probing_(core.runtime(), absl::Seconds(1), [this] { Probe(); }) {}

ReplicaPool::~ReplicaPool() = default;

void ReplicaPool::Start() {
  for (PeerSet* set : {replicas_.get(), relays_.get()}) {
    set->Start(core_, [this] {
      UpdateMembers();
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

void ReplicaPool::UpdateMembers() {
  MutexLock lock(mu_);
  std::map<const Peer*, MemberPointer> known;
  for (MemberPointer& member : std::exchange(members_, {})) known[member->peer.get()] = member;
  for (const bool relay : {false, true}) {
    const std::shared_ptr<const Peers> peers = (relay ? relays_ : replicas_)->peers();
    for (const std::shared_ptr<Peer>& peer : *peers) {
      const bool remote = peer->listing.endpoint.remote;
      if (relay && remote) continue;  // Each site has its own.
      MemberPointer& member = members_.emplace_back(known[peer.get()]);
      if (member != nullptr) continue;
      member = std::make_shared<Member>(Member{peer, Hash(peer->address(), relay ? 1 : 0)});
      member->health.address = peer->address();
      member->health.healthy = true;
      member->health.relay = relay;
      member->health.remote = remote;
    }
  }
}

uint64_t ReplicaPool::RelayFor(std::string_view key) const {
  std::pair<uint64_t, uint64_t> winner(0, 0);  // Its lot for this key, and its name.
  MutexLock lock(mu_);
  for (const MemberPointer& member : members_) {
    if (!member->health.relay || !member->health.healthy) continue;
    winner = std::max(winner, {Hash(key, member->name), member->name});
  }
  return winner.second;
}

void ReplicaPool::Fetch(FetchCall fetch, uint64_t relay, Deadline deadline, OnDone done) {
  const auto call = std::make_shared<Call>(Call{std::move(fetch), deadline, std::move(done)});
  MutexLock lock(mu_);
  const auto owner = std::ranges::find(members_, relay, &Member::name);
  if (Launch(call, owner != members_.end() ? *owner : Choose(*call))) return;
  call->fetch.NoteFailure(absl::UnavailableError(
      replicas_->configured() ? replicas_->trouble() : "this proxy has no replicas"));
  Arm(call, absl::ZeroDuration());
}

ReplicaPool::MemberPointer ReplicaPool::Choose(const Call& call) {
  // Those that work before those set aside, this site before others, and of the others the
  // nearest.
  const auto distance = [](const ReplicaHealth& health) {
    const bool measured = health.round_trip != absl::ZeroDuration();
    const absl::Duration trip = measured ? health.round_trip : absl::InfiniteDuration();
    return std::tuple(!health.healthy, health.remote, health.remote ? trip : absl::ZeroDuration());
  };
  const auto open = [&](const Member& member) {
    return !member.health.relay && !call.attempts.contains(member.name);
  };
  std::tuple reach(true, true, absl::InfiniteDuration());
  for (const MemberPointer& member : members_) {
    if (open(*member)) reach = std::min(reach, distance(member->health));
  }
  std::get<absl::Duration>(reach) = std::get<absl::Duration>(reach) * 5 / 4 + absl::Milliseconds(2);

  // Within that reach replicas take turns, and one gives up its turn only to a clearly better one.
  MemberPointer best;
  std::pair<bool, absl::Duration> best_cost;
  ++turn_;
  for (size_t step = 0; step < members_.size(); ++step) {
    const MemberPointer& member = members_[(turn_ + step) % members_.size()];
    if (!open(*member) || reach < distance(member->health)) continue;
    const bool behind = member->health.index < call.fetch.newest_index();
    const absl::Duration wait = member->health.latency * (member->outstanding + 1);
    if (best == nullptr || std::pair(behind, 2 * wait + absl::Milliseconds(2)) < best_cost) {
      best = member;
      best_cost = {behind, wait};
    }
  }
  return best;
}

bool ReplicaPool::Launch(const CallPointer& call, const MemberPointer& member) {
  if (member == nullptr) return false;
  ReplicaHealth& health = member->health;
  v1::FetchRequest request;
  std::vector<size_t> asked = call->fetch.FillRequest(health.relay, request);
  ++member->outstanding;
  ++health.calls;
  call->attempts[member->name].cancel = member->peer->link->Fetch(
      request, call->deadline,
      guard_.Wrap([this, call, weak = std::weak_ptr(member), name = member->name,
                   asked = std::move(asked)](auto reply) {
        // A member that has been delisted since is judged for this call alone.
        const MemberPointer asked_member = weak.lock();
        Member delisted{nullptr, name};
        OnReply(call, asked_member != nullptr ? *asked_member : delisted, asked, std::move(reply));
      }));
  if (call->attempts.size() < members_.size()) {
    // A large reply is given the time that it takes at 50 MB/s.
    Arm(call, std::clamp(4 * std::max(health.latency, health.round_trip),
                         health.relay ? kShortestRelayHedge : kShortestHedge, absl::Seconds(1)) +
                  absl::Microseconds(static_cast<int64_t>(call->fetch.bytes() / 50)));
  }
  return true;
}

void ReplicaPool::Arm(const CallPointer& call, absl::Duration delay) {
  core_.runtime().CancelTimer(call->timer);
  call->timer =
      core_.runtime().RunAt(Deadline::After(delay), guard_.Wrap([this, call] { OnTimer(call); }));
}

void ReplicaPool::OnTimer(const CallPointer& call) {
  {
    MutexLock lock(mu_);
    if (call->finished) return;
    if (call->awaiting()) {
      hedges_ += Launch(call, Choose(*call)) ? 1 : 0;
      return;
    }
    if (Continue(call)) return;
    call->finished = true;
  }
  Finish(*call);
}

void ReplicaPool::OnReply(const CallPointer& call, Member& member, const std::vector<size_t>& asked,
                          absl::StatusOr<v1::FetchReply> reply) {
  {
    MutexLock lock(mu_);
    ReplicaHealth& health = member.health;
    Call::Attempt& attempt = call->attempts[member.name];
    --member.outstanding;
    attempt.cancel = nullptr;
    // A call that lost to its hedge counts too: it took at least this long.
    if (reply.ok() || call->finished) Average(health.latency, attempt.started.elapsed());
    if (call->finished) {
      // A relay's keys go nowhere else while it counts as healthy, however slow it is.
      if (health.relay && !reply.ok()) member.SetAside(absl::UnavailableError("it was too slow"));
      return;
    }

    const size_t missing = call->fetch.missing();
    const absl::StatusOr<Outcome> outcome =
        reply.ok() ? call->fetch.Take(asked, *reply, health.address, health.relay) : reply.status();
    // A relay gets one try.
    attempt.outcome = health.relay ? Outcome::kLacking : outcome.value_or(Outcome::kFailed);
    if (health.relay) from_relays_ += missing - call->fetch.missing();
    if (outcome.ok()) {
      health.index = reply->index();
      health.healthy = true;
      member.strikes = 0;
    } else {
      member.SetAside(outcome.status());
      call->fetch.NoteFailure(Annotate(outcome.status(), health.address));
    }
    if (!call->fetch.complete() && Continue(call)) return;
    call->finished = true;
  }
  Finish(*call);
}

bool ReplicaPool::Continue(const CallPointer& call) {
  if (call->deadline.passed()) return false;
  if (Launch(call, Choose(*call))) {
    ++retries_;
    return true;
  }
  // A replica that is behind is waited for, even while another has yet to answer.
  const bool hopeful = call->Has(Outcome::kBehind) ||
                       (call->Has(Outcome::kFailed) && call->round + 1 < kRoundsInOutage);
  if (!hopeful) return call->awaiting();
  std::erase_if(call->attempts, [](const auto& attempt) {
    return attempt.second.outcome.value_or(Outcome::kLacking) != Outcome::kLacking;
  });
  Arm(call, Doubling(absl::Milliseconds(8), call->round++, absl::Milliseconds(128)));
  return true;
}

void ReplicaPool::Finish(Call& call) {
  std::vector<Link::Cancel> losers;
  {
    MutexLock lock(mu_);
    core_.runtime().CancelTimer(call.timer);
    for (auto& [name, attempt] : call.attempts) {
      if (attempt.cancel) losers.push_back(std::exchange(attempt.cancel, nullptr));
    }
  }
  std::exchange(call.done, nullptr)(call.fetch.TakeResults());
  for (const Link::Cancel& cancel : losers) cancel();
}

void ReplicaPool::SendProbe(const MemberPointer& member, v1::FetchRequest request,
                            std::function<void(v1::FetchReply&)> answered) {
  if (const auto database = core_.db().Current(); database.ok()) {
    request.set_database((*database)->lineage()->database);
  }
  request.set_to_relay(member->health.relay);
  ++member->probes;
  const auto on_reply = [this, weak = std::weak_ptr(member), known = request.database() != 0,
                         start = Deadline::Now(),
                         answered = std::move(answered)](absl::StatusOr<v1::FetchReply> reply) {
    const MemberPointer probed = weak.lock();
    if (probed == nullptr) return;
    MutexLock lock(mu_);
    --probed->probes;
    if (!reply.ok()) return probed->SetAside(reply.status());
    ReplicaHealth& health = probed->health;
    const absl::Duration trip = start.elapsed();
    if (known) health.index = reply->index();
    NoteRoundTrip(health.round_trip, trip);
    // Brings back the average of a replica that is no longer chosen for having been slow.
    if (trip < health.latency) health.latency = (health.latency + trip) / 2;
    if (probed->aside_until.passed()) health.healthy = true;
    answered(*reply);
  };
  member->peer->link->Fetch(request, Deadline::After(kProbeTimeout), guard_.Wrap(on_reply));
}

void ReplicaPool::Probe(const std::shared_ptr<void>& done) {
  MutexLock lock(mu_);
  // Other sites are watched less closely while this one has a replica.
  const bool served_here = std::ranges::any_of(members_, [](const MemberPointer& member) {
    return member->health.healthy && !member->health.remote && !member->health.relay;
  });
  const bool widely = !served_here || ++probe_rounds_ <= 4 || probe_rounds_ % 8 == 0;
  for (const MemberPointer& member : members_) {
    if (done != nullptr) {
      member->aside_until = Deadline::Now();
    } else if (member->probes > 0 || (member->health.remote && !widely)) {
      continue;
    }
    SendProbe(member, {}, [done](const v1::FetchReply& /*reply*/) {});
  }
}

void ReplicaPool::AskWhatWasMissed(const OnMissed& missed) {
  MutexLock lock(mu_);
  for (const MemberPointer& member : members_) {
    if (!member->health.relay || !member->health.healthy || member->probes > 0) continue;
    v1::FetchRequest request;
    request.set_missed_after(member->missed_count.value_or(UINT64_MAX));
    // The member is alive while the answer is being passed on.
    SendProbe(member, request, [&relay = *member, missed](v1::FetchReply& reply) {
      relay.missed_count = reply.missed_count();
      missed({reply.missed_keys().begin(), reply.missed_keys().end()});
    });
  }
}

Index ReplicaPool::newest_index() const {
  MutexLock lock(mu_);
  Index newest = 0;
  for (const MemberPointer& member : members_) {
    if (!member->health.relay) newest = std::max(newest, member->health.index);
  }
  return newest;
}

void ReplicaPool::Report(NodeStats& stats) const {
  MutexLock lock(mu_);
  stats.fetch_retries = retries_;
  stats.fetch_hedges = hedges_;
  stats.fetched_from_relays = from_relays_;
  for (const MemberPointer& member : members_) stats.replicas.push_back(member->health);
}

}  // namespace qs::internal
