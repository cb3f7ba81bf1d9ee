// A replica pool's decisions: whom to ask for a value, when to hedge or retry, when to give up, and
// which peers are healthy. It has no I/O, clock or randomness; ReplicaPool supplies all three.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "lib/proxy/fetch_call.h"
#include "lib/replication/peer_set.h"
#include "lib/util/backoff.h"
#include "qs/stats.h"

namespace qs::internal {

// Times are counted from when the pool was made. Not thread-safe.
class ReplicaPoolState {
 public:
  // A replica or a relay.
  struct Member {
    std::shared_ptr<Peer> peer;
    uint64_t id = 0;  // The hash of its address.
    ReplicaHealth health = {};
    int fetches_in_flight = 0;
    int probes_in_flight = 0;
    // After a failure, a probe that succeeds does not make it healthy again before this time.
    absl::Duration unhealthy_until = {};
    Backoff backoff{absl::Milliseconds(50), absl::Seconds(2)};
    uint64_t misses_seen = UINT64_MAX;  // Of a relay: the `missed_count` of its last reply.
  };
  using MemberPointer = std::shared_ptr<Member>;

  // One fetch. It goes in rounds, and asks each replica at most once in a round.
  struct Call {
    struct Attempt {
      absl::Duration started;
      std::optional<FetchCall::Outcome> outcome = {};  // None until the reply arrives.
    };
    FetchCall fetch;
    absl::Duration deadline;
    std::map<uint64_t, Attempt> attempts = {};  // In this round, by member id.
    int round = 0;
    Backoff between_rounds{absl::Milliseconds(8), absl::Milliseconds(128)};
    bool finished = false;
  };

  // What to do next for a call. With nothing set, wait.
  struct Actions {
    MemberPointer ask = nullptr;               // Send it a request for the missing values.
    std::optional<absl::Duration> timer = {};  // Call OnTimer after this, and drop any older timer.
    bool finish = false;                       // Hand over the results, and cancel other requests.
  };

  explicit ReplicaPoolState(uint64_t random) : turn_(random % 1024) {}

  // A peer that stays keeps its health.
  void SetPeers(const Peers& replicas, const Peers& relays);

  // Asks `relay` first, if that is the id of a member.
  Actions Start(Call& call, uint64_t relay, absl::Duration now);
  Actions OnTimer(Call& call, absl::Duration now);
  // `asked` is what FetchCall::FillRequest returned.
  Actions OnReply(Call& call, Member& member, const std::vector<size_t>& asked,
                  absl::StatusOr<v1::FetchReply>& reply, absl::Duration now);

  // Call it every second. With `all`, every member is due, and is healthy as soon as it answers.
  std::vector<MemberPointer> DueForProbe(bool all);
  static void OnProbed(Member& member, const absl::Status& status, absl::Duration round_trip,
                       absl::Duration now);

  // The id of the healthy relay that owns a key, or 0. This is rendezvous hashing: proxies with the
  // same relays agree, and a relay that comes or goes moves only its own share of the keys.
  uint64_t RelayFor(std::string_view key) const;
  const std::vector<MemberPointer>& members() const { return members_; }
  void Report(NodeStats& stats) const;

 private:
  // The best replica that the call has not asked in this round, if any.
  MemberPointer Choose(const Call& call);
  // Does nothing if `member` is null.
  Actions Ask(Call& call, const MemberPointer& member, absl::Duration now);
  // Asks another replica, or waits for the next round, or finishes the call.
  Actions Retry(Call& call, absl::Duration now);

  std::vector<MemberPointer> members_;
  size_t turn_;
  uint64_t probe_rounds_ = 0;
  uint64_t retries_ = 0;
  uint64_t hedges_ = 0;
  uint64_t from_relays_ = 0;
};

}  // namespace qs::internal
