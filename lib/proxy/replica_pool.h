// The relays and replicas that a proxy fetches from. ReplicaPoolState makes the decisions, and this
// class carries them out: it sends the requests and sets the timers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/proxy/replica_pool_state.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Thread-safe.
class ReplicaPool {
 public:
  // One result for each item, in order.
  using OnDone = std::function<void(std::vector<FetchResult>)>;
  // Gets keys that a relay's proxies have missed. Must not block.
  using OnMissed = std::function<void(std::vector<std::string>)>;

  ReplicaPool(const Core& core, std::unique_ptr<PeerSet> replicas, std::unique_ptr<PeerSet> relays);

  void Start();
  void Stop();

  bool has_relays() const { return relays_->configured(); }
  uint64_t RelayFor(std::string_view key) const;

  // Asks `relay` first, unless that is 0. Calls `done` once, by the timeout and never before
  // returning, unless the pool stops first. `done` must not block.
  void Fetch(FetchCall fetch, uint64_t relay, absl::Duration timeout, OnDone done);

  // Asks peers for their index, which is also how an unhealthy one recovers. `done`, if
  // given, is destroyed once all have answered.
  void Probe(const std::shared_ptr<void>& done = nullptr);
  void AskRecentMisses(const OnMissed& missed);
  // The highest that any replica has reported.
  Index newest_index() const;

  void Report(NodeStats& stats) const;

 private:
  struct Call;
  using CallPointer = std::shared_ptr<Call>;
  using Member = ReplicaPoolState::Member;
  using MemberPointer = ReplicaPoolState::MemberPointer;
  using Event = absl::FunctionRef<ReplicaPoolState::Actions(ReplicaPoolState&, absl::Duration now)>;

  // Passes an event to the state under the lock, and does what it says.
  void Handle(const CallPointer& call, Event event) ABSL_LOCKS_EXCLUDED(mu_);
  // Returns whether the call has just finished.
  bool Perform(const CallPointer& call, const ReplicaPoolState::Actions& actions)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Calls `answered` under the lock, if the probe succeeds.
  void ProbeOne(const MemberPointer& member, v1::FetchRequest request,
                std::function<void(Member&, const v1::FetchReply&)> answered)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Core& core_;
  const std::unique_ptr<PeerSet> replicas_;
  const std::unique_ptr<PeerSet> relays_;
  const Deadline started_ = Deadline::Now();
  CallbackGuard guard_;
  mutable Mutex mu_;  // Guards members and calls too.
  ReplicaPoolState state_ ABSL_GUARDED_BY(mu_);
  PeriodicTask probing_;
};

}  // namespace qs::internal
