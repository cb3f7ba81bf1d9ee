#include "lib/proxy/replica_pool_state.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "lib/util/check.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

using Outcome = FetchCall::Outcome;

constexpr absl::Duration kShortestHedge = absl::Milliseconds(10);
// A relay may be waiting for a replica itself, and going round it would fetch the value twice.
constexpr absl::Duration kShortestRelayHedge = absl::Milliseconds(250);
// Rounds of all replicas before an outage is reported. Together they take about a quarter second,
// enough to reconnect to a replica that has just restarted.
constexpr int kRoundsInOutage = 6;

void MarkUnhealthy(ReplicaPoolState::Member& member, const absl::Status& why, absl::Duration now) {
  ++member.health.errors;
  member.health.last_error = Message(why);
  member.health.healthy = false;
  member.unhealthy_until = now + member.backoff.Next();
}

// With nullopt, whether a reply is still awaited.
bool HasOutcome(const ReplicaPoolState::Call& call, std::optional<Outcome> outcome) {
  return std::ranges::any_of(call.attempts,
                             [&](const auto& asked) { return asked.second.outcome == outcome; });
}

ReplicaPoolState::Actions Finish(ReplicaPoolState::Call& call) {
  QS_DCHECK(!call.finished);
  call.finished = true;
  return {.finish = true};
}

}  // namespace

void ReplicaPoolState::SetPeers(const Peers& replicas, const Peers& relays) {
  std::map<const Peer*, MemberPointer> known;
  for (MemberPointer& member : std::exchange(members_, {})) known[member->peer.get()] = member;
  for (const bool relay : {false, true}) {
    for (const std::shared_ptr<Peer>& peer : relay ? relays : replicas) {
      const bool remote = peer->listing.endpoint.remote;
      if (relay && remote) continue;  // Each site has its own relays.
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

uint64_t ReplicaPoolState::RelayFor(std::string_view key) const {
  std::pair<uint64_t, uint64_t> winner(0, 0);  // Its score for this key, and its id.
  for (const MemberPointer& member : members_) {
    if (!member->health.relay || !member->health.healthy) continue;
    winner = std::max(winner, {Hash(key, member->id), member->id});
  }
  return winner.second;
}

ReplicaPoolState::MemberPointer ReplicaPoolState::Choose(const Call& call) {
  // Healthy replicas come first, then those in this site, and among other sites the nearest.
  const auto distance = [](const ReplicaHealth& health) {
    const bool measured = health.round_trip != absl::ZeroDuration();
    const absl::Duration trip = measured ? health.round_trip : absl::InfiniteDuration();
    return std::tuple(!health.healthy, health.remote, health.remote ? trip : absl::ZeroDuration());
  };
  const auto eligible = [&](const Member& member) {
    return !member.health.relay && !call.attempts.contains(member.id);
  };
  std::tuple reach(true, true, absl::InfiniteDuration());
  for (const MemberPointer& member : members_) {
    if (eligible(*member)) reach = std::min(reach, distance(member->health));
  }
  std::get<absl::Duration>(reach) = std::get<absl::Duration>(reach) * 5 / 4 + absl::Milliseconds(2);

  // Replicas that are about that near take turns, and one gives up its turn only to a clearly
  // better one.
  MemberPointer best;
  std::pair<bool, absl::Duration> best_cost;
  ++turn_;
  for (size_t step = 0; step < members_.size(); ++step) {
    const MemberPointer& member = members_[(turn_ + step) % members_.size()];
    if (!eligible(*member) || reach < distance(member->health)) continue;
    const bool behind = member->health.index < call.fetch.newest_index();
    const absl::Duration wait = member->health.latency * (member->fetches_in_flight + 1);
    if (best == nullptr || std::pair(behind, 2 * wait + absl::Milliseconds(2)) < best_cost) {
      best = member;
      best_cost = {behind, wait};
    }
  }
  return best;
}

ReplicaPoolState::Actions ReplicaPoolState::Ask(Call& call, const MemberPointer& member,
                                                absl::Duration now) {
  if (member == nullptr) return {};
  QS_DCHECK(!call.finished && !call.attempts.contains(member->id));
  ReplicaHealth& health = member->health;
  ++member->fetches_in_flight;
  ++health.calls;
  call.attempts[member->id] = {now};
  if (call.attempts.size() >= members_.size()) return {member};
  // If the reply is late, another replica is asked as well. A large one is allowed 50 MB/s.
  const absl::Duration hedge_after =
      std::clamp(4 * std::max(health.latency, health.round_trip),
                 health.relay ? kShortestRelayHedge : kShortestHedge, absl::Seconds(1));
  return {member, hedge_after + absl::Microseconds(static_cast<int64_t>(call.fetch.bytes() / 50))};
}

ReplicaPoolState::Actions ReplicaPoolState::Start(Call& call, uint64_t relay, absl::Duration now) {
  const auto owner = std::ranges::find(members_, relay, &Member::id);
  const MemberPointer first = owner != members_.end() ? *owner : Choose(call);
  // With nobody to ask, the timer ends the call, since its callback must not run before it starts.
  return first != nullptr ? Ask(call, first, now) : Actions{.timer = absl::ZeroDuration()};
}

ReplicaPoolState::Actions ReplicaPoolState::OnTimer(Call& call, absl::Duration now) {
  if (call.finished) return {};
  if (!HasOutcome(call, std::nullopt)) return Retry(call, now);
  Actions hedge = Ask(call, Choose(call), now);
  if (hedge.ask != nullptr) ++hedges_;
  return hedge;
}

ReplicaPoolState::Actions ReplicaPoolState::OnReply(Call& call, Member& member,
                                                    const std::vector<size_t>& asked,
                                                    absl::StatusOr<v1::FetchReply>& reply,
                                                    absl::Duration now) {
  QS_DCHECK(call.attempts.contains(member.id) && member.fetches_in_flight > 0);
  ReplicaHealth& health = member.health;
  Call::Attempt& attempt = call.attempts[member.id];
  --member.fetches_in_flight;
  // The latency is a moving average. A request that lost to its hedge took at least this long.
  if (reply.ok() || call.finished) {
    const bool first = health.latency == absl::ZeroDuration();
    health.latency += (now - attempt.started - health.latency) / (first ? 1 : 8);
  }
  if (call.finished) {
    // A healthy relay is asked first for all its keys, so a slow one must count as unhealthy.
    if (health.relay && !reply.ok()) {
      MarkUnhealthy(member, absl::UnavailableError("it was too slow"), now);
    }
    return {};
  }

  const size_t missing = call.fetch.missing();
  const absl::StatusOr<Outcome> outcome =
      reply.ok() ? call.fetch.Take(asked, *reply, health.address, health.relay) : reply.status();
  // A relay is not asked again, whatever it answered.
  attempt.outcome = health.relay ? Outcome::kLacking : outcome.value_or(Outcome::kFailed);
  if (health.relay) from_relays_ += missing - call.fetch.missing();
  if (outcome.ok()) {
    health.index = reply->index();
    health.healthy = true;
    member.backoff.Reset();
  } else {
    MarkUnhealthy(member, outcome.status(), now);
    call.fetch.NoteFailure(Annotate(outcome.status(), health.address));
  }
  return call.fetch.missing() == 0 ? Finish(call) : Retry(call, now);
}

ReplicaPoolState::Actions ReplicaPoolState::Retry(Call& call, absl::Duration now) {
  if (now >= call.deadline) return Finish(call);
  if (const MemberPointer next = Choose(call); next != nullptr) {
    ++retries_;
    return Ask(call, next, now);
  }
  // A replica that is behind gets another round, even while another has yet to answer.
  const bool another_round =
      HasOutcome(call, Outcome::kBehind) ||
      (HasOutcome(call, Outcome::kFailed) && call.round + 1 < kRoundsInOutage);
  if (!another_round) return HasOutcome(call, std::nullopt) ? Actions() : Finish(call);
  std::erase_if(call.attempts, [](const auto& attempt) {
    return attempt.second.outcome.value_or(Outcome::kLacking) != Outcome::kLacking;
  });
  ++call.round;
  return {.timer = call.between_rounds.Next()};
}

std::vector<ReplicaPoolState::MemberPointer> ReplicaPoolState::DueForProbe(bool all) {
  // Other sites are watched less closely while this one has a healthy replica.
  const bool served_here = std::ranges::any_of(members_, [](const MemberPointer& member) {
    return member->health.healthy && !member->health.remote && !member->health.relay;
  });
  const bool other_sites = !served_here || ++probe_rounds_ <= 4 || probe_rounds_ % 8 == 0;
  std::vector<MemberPointer> due;
  for (const MemberPointer& member : members_) {
    if (all) member->unhealthy_until = {};
    if (all || (member->probes_in_flight == 0 && (other_sites || !member->health.remote))) {
      due.push_back(member);
    }
  }
  return due;
}

void ReplicaPoolState::OnProbed(Member& member, const absl::Status& status,
                                absl::Duration round_trip, absl::Duration now) {
  if (!status.ok()) return MarkUnhealthy(member, status, now);
  ReplicaHealth& health = member.health;
  NoteRoundTrip(health.round_trip, round_trip);
  // A replica that was slow gets no more fetches, so only probes can bring its latency down again.
  if (round_trip < health.latency) health.latency = (health.latency + round_trip) / 2;
  if (now >= member.unhealthy_until) health.healthy = true;
}

void ReplicaPoolState::Report(NodeStats& stats) const {
  stats.fetch_retries = retries_;
  stats.fetch_hedges = hedges_;
  stats.fetched_from_relays = from_relays_;
  for (const MemberPointer& member : members_) stats.replicas.push_back(member->health);
}

}  // namespace qs::internal
