// Keeps a replica or proxy attached to one of its upstreams. FollowerState makes the decisions,
// and this class carries them out on a thread of its own.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "lib/db/core.h"
#include "lib/replication/follower_state.h"
#include "lib/replication/peer_prober.h"
#include "lib/replication/peer_set.h"
#include "lib/util/tasks.h"

namespace qs::internal {

class Follower final : public Component {
 public:
  // A proxy's sliding window, which limits the values that it wants with a snapshot.
  struct Window {
    absl::Duration age;
    uint64_t bytes = 0;
  };

  Follower(Core& core, std::unique_ptr<PeerSet> upstreams, FollowOptions options,
           std::optional<Window> window);

  void Start() override;
  void Report(NodeStats& stats) override;
  void Stop() override;

  void Describe(TreeNode& self) const;
  // Ends the pause between two attempts.
  void RetryNow();
  // Runs PromoteCore between two frames and, once the node is a root, follows no more.
  absl::Status Promote(uint64_t min_generation);

 private:
  void Run();
  // Follows one upstream until that fails or a better one is found. Returns the pause to make.
  absl::Duration Try(const FollowerState::Attempt& attempt);
  // Runs one stream, and returns why it ended: OK if that was to move to a better parent.
  absl::Status Follow(StreamPump& pump, const std::shared_ptr<Peer>& upstream);
  // Has Stats show why the node has no parent.
  void PublishFailures(absl::StatusCode code);
  // Every second: decides whether to move, and sends the next probes.
  void Tick();
  // Logs, once for each, the upstreams whose generation has this node's number but another origin.
  void ReportClashes(const std::vector<Candidate>& candidates);
  bool Finished() const { return core_.closed() || core_.role() == Role::kRoot; }
  uint64_t Lag() const;

  Core& core_;
  const std::unique_ptr<PeerSet> upstreams_;
  const FollowOptions options_;
  const bool replica_ = !Layout::Of(core_.role()).separated();
  v1::FollowRequest request_;  // The fields that are the same for every stream.
  Deadline started_ = Deadline::Now();
  PeerProber prober_;
  Waiter waiter_{core_.notifier()};

  std::atomic<bool> retry_now_ = false;
  std::atomic<Index> parent_index_ = 0;
  std::atomic<uint64_t> received_bytes_ = 0;

  Mutex stop_mu_;
  Mutex frame_mu_;    // Held while a frame is applied. Taken before the commit lock.
  mutable Mutex mu_;  // Never held across I/O. Taken before the prober's and the peer set's.
  FollowerState state_ ABSL_GUARDED_BY(mu_);

  // Used only by the thread.
  std::string remembered_parent_;
  // The other nodes of the cycle that ended the last attempt. They are still reported as ancestors,
  // so that they see the cycle too: one of them may have another upstream.
  std::vector<uint64_t> cycle_;

  std::set<uint64_t> reported_clashes_;  // Used only by Tick.
  PeriodicTask ticker_;
  std::thread thread_;
};

}  // namespace qs::internal
