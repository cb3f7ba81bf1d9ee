// The asking side of the Fetch calls that have no keys: probes, and the tree reports and clock
// readings that travel with them. replication.proto describes each.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "lib/db/core.h"
#include "lib/replication/parent_choice.h"
#include "lib/replication/send_clock.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// A probe that names the node's database, and its generation or `max_generation` if that is lower.
v1::FetchRequest NewProbe(const Core& core, uint64_t max_generation = 0);

struct ProbeTiming {
  absl::Duration round_trip;
  std::optional<ClockReading> clock = {};
};
using OnProbed = std::function<void(const absl::StatusOr<v1::FetchReply>&, const ProbeTiming&)>;

// Sends a probe and times it. Calls `done` once, on another thread, unless `guard` closes first.
void SendProbe(const Core& core, const CallbackGuard& guard, Link& link,
               const v1::FetchRequest& request, OnProbed done);

// Keeps what a follower knows of its upstreams up to date. Thread-safe.
class PeerProber {
 public:
  PeerProber(const Core& core, const PeerSet& upstreams) : core_(core), upstreams_(upstreams) {}

  // Probes `parent`, which may be null, and the peers that might take its place. Those in other
  // sites are probed only if `other_sites`.
  void Probe(const std::shared_ptr<Peer>& parent, bool other_sites);
  // Waits until every probe has its answer, or until the deadline.
  void AwaitAnswers(Deadline deadline);

  // For a minute, the follower does not leave a working parent for this peer. The peer is also
  // probed, since it may be a root that has yet to learn of a later generation.
  void Penalize(const std::shared_ptr<Peer>& peer);

  // The peer, with the result of its last probe.
  Candidate Recall(const std::shared_ptr<Peer>& peer) const;
  std::vector<Candidate> candidates() const;
  ClockReading ClockOf(const std::shared_ptr<Peer>& peer) const;

  void Stop() { guard_.Close(); }

 private:
  struct Record {
    ProbeResult probe;
    ClockReading clock;
    bool probing = false;
    Deadline penalized_until = Deadline::Now();
    Deadline check_access_at = Deadline::Now();
  };

  v1::FetchRequest Request() const;
  // Does nothing while an earlier probe of the peer is unanswered.
  void ProbeOne(const std::shared_ptr<Peer>& peer, const v1::FetchRequest& request);
  void ReportTree(const std::shared_ptr<Peer>& parent, v1::FetchRequest request);
  void CheckWriteAccess(const std::shared_ptr<Peer>& peer);

  const Core& core_;
  const PeerSet& upstreams_;
  CallbackGuard guard_;
  mutable Mutex mu_;
  CondVar answered_;
  std::map<std::weak_ptr<Peer>, Record, std::owner_less<>> records_ ABSL_GUARDED_BY(mu_);
  // A probe that names a later generation deposes a root. So probes name only one that has been
  // seen at a peer where this node may write, and this is the latest of those.
  uint64_t trusted_generation_ ABSL_GUARDED_BY(mu_) = 1;
  size_t unanswered_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace qs::internal
