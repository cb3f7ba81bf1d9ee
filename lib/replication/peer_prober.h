// Probes a follower's upstreams, and reports the tree below it to its parent.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "lib/db/core.h"
#include "lib/replication/parent_choice.h"
#include "lib/replication/send_clock.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Thread-safe.
class PeerProber {
 public:
  PeerProber(const Core& core, const PeerSet& upstreams) : core_(core), upstreams_(upstreams) {}

  // Probes `parent`, which may be null, and the peers that might take its place. Those in other
  // sites are probed only if `widely`.
  void Probe(const std::shared_ptr<Peer>& parent, bool widely);
  // Probes one peer that is not the parent.
  void ProbeOne(const std::shared_ptr<Peer>& peer);
  // Until every probe has its answer, or the deadline.
  void AwaitAnswers(Deadline deadline);

  // For a minute, the peer is no reason to leave a parent that works.
  void Penalize(const std::shared_ptr<Peer>& peer);

  Candidate Recall(const std::shared_ptr<Peer>& peer) const;
  std::vector<Candidate> candidates() const;
  ClockReading ClockOf(const std::shared_ptr<Peer>& peer) const;

  void Stop() { guard_.Close(); }

 private:
  struct Record {
    ProbeResult probe;
    ClockReading clock;
    bool asked = false;
    Deadline ask_rights_at = Deadline::Now();
  };

  v1::FetchRequest NewProbe() const;
  void Ask(const std::shared_ptr<Peer>& peer, const v1::FetchRequest& request);
  void AskRights(const std::shared_ptr<Peer>& peer);

  const Core& core_;
  const PeerSet& upstreams_;
  CallbackGuard guard_;
  mutable Mutex mu_;
  CondVar answered_;
  std::map<std::weak_ptr<Peer>, Record, std::owner_less<>> records_ ABSL_GUARDED_BY(mu_);
  // The latest generation shown by a peer at which this node may write. Probes name no later one.
  uint64_t vouched_ ABSL_GUARDED_BY(mu_) = 1;
  size_t unanswered_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace qs::internal
