// The relays and replicas that a proxy fetches from: which to ask, when to ask another, and when
// to give up.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/proxy/fetch_call.h"
#include "lib/replication/peer_set.h"
#include "lib/util/mutex.h"
#include "lib/util/tasks.h"
#include "qs/stats.h"

namespace qs::internal {

// Thread-safe.
class ReplicaPool {
 public:
  // One arrival for each item, in order.
  using OnDone = std::function<void(std::vector<FetchResult>)>;
  // Gets keys that a relay's proxies have missed. Must not block.
  using OnMissed = std::function<void(std::vector<std::string>)>;

  ReplicaPool(const Core& core, std::unique_ptr<PeerSet> replicas, std::unique_ptr<PeerSet> relays);
  ~ReplicaPool();

  void Start();
  void Stop();

  bool has_relays() const { return relays_->configured(); }
  // Names the live relay that owns a key, or gives 0. Every proxy with the same relays agrees, and
  // a relay that comes or goes moves only its own share of the keys.
  uint64_t RelayFor(std::string_view key) const;

  // Asks `relay` first, unless that is 0. Calls `done` once, by the deadline and never before
  // returning, unless the pool stops first. `done` must not block.
  void Fetch(FetchCall fetch, uint64_t relay, Deadline deadline, OnDone done);

  // Asks peers for their index, which is also how one that was set aside comes back. `done`, if
  // given, is destroyed once all have answered.
  void Probe(const std::shared_ptr<void>& done = nullptr);
  void AskWhatWasMissed(const OnMissed& missed);
  // The highest that any replica has reported.
  Index newest_index() const;

  void Report(NodeStats& stats) const;

 private:
  struct Member;
  struct Call;
  using MemberPointer = std::shared_ptr<Member>;
  using CallPointer = std::shared_ptr<Call>;

  void UpdateMembers();
  // The best replica that the call has not tried in this round, if any.
  MemberPointer Choose(const Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // False if `member` is null.
  bool Launch(const CallPointer& call, const MemberPointer& member)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void OnReply(const CallPointer& call, Member& member, const std::vector<size_t>& asked,
               absl::StatusOr<v1::FetchReply> reply);
  void OnTimer(const CallPointer& call);
  // Tries elsewhere or later. False if the call is at its end.
  bool Continue(const CallPointer& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Finish(Call& call) ABSL_LOCKS_EXCLUDED(mu_);
  void Arm(const CallPointer& call, absl::Duration delay) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Sends a request without keys, and passes a good reply on under the lock.
  void SendProbe(const MemberPointer& member, v1::FetchRequest request,
                 std::function<void(v1::FetchReply&)> answered) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Core& core_;
  const std::unique_ptr<PeerSet> replicas_;
  const std::unique_ptr<PeerSet> relays_;
  CallbackGuard guard_;
  mutable Mutex mu_;  // Guards members and calls too.
  std::vector<MemberPointer> members_ ABSL_GUARDED_BY(mu_);
  size_t turn_ ABSL_GUARDED_BY(mu_);
  uint64_t probe_rounds_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t retries_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t hedges_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t from_relays_ ABSL_GUARDED_BY(mu_) = 0;
  PeriodicTask probing_;
};

}  // namespace qs::internal
