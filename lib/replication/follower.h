// Keeps a replica or proxy attached to one of its upstreams.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "lib/db/core.h"
#include "lib/replication/parent_choice.h"
#include "lib/replication/peer_prober.h"
#include "lib/replication/peer_set.h"
#include "lib/util/tasks.h"

namespace qs::internal {

class Follower final : public Component {
 public:
  // The values that a proxy wants with a snapshot.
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
  // One try at one upstream, from the first request until the stream ends.
  struct Attempt {
    std::shared_ptr<Peer> upstream;
    bool bounded = false;      // The upstream may refuse for having enough children.
    bool overflowing = false;  // It would have.
    bool advanced = false;
    bool copying = false;    // Part of a snapshot has arrived.
    bool lacks_log = false;  // The upstream's log does not reach back to this node.
  };

  void Run();
  // The best upstream that has not been tried in this round; none starts the next round.
  std::optional<Attempt> Choose();
  // Whether to ask other upstreams for the log, before copying from one that lacks it.
  bool WorthAskingOthers(const Peer& upstream);
  // Returns why the stream ended.
  absl::Status Follow(Attempt& attempt, bool snapshot);
  absl::Status CheckUseful(const Peer& parent, const v1::Frame& frame, bool caught_up) const;
  void NoteFailure(const std::string& address, const absl::Status& status);
  void SetParent(const std::shared_ptr<Peer>& parent, bool overflowing);
  // Every second: probes, and decides whether to move.
  void Survey();
  // Logs, once for each, the upstreams whose generation has this node's number but another origin.
  void ReportClashes(const std::vector<Candidate>& candidates);
  bool Finished() const { return core_.closed() || core_.role() == Role::kRoot; }
  uint64_t Lag() const;

  Core& core_;
  const std::unique_ptr<PeerSet> upstreams_;
  const FollowOptions options_;
  const std::optional<Window> window_;
  const ParentChoice choice_;
  PeerProber prober_;
  Waiter waiter_{core_.notifier()};

  std::atomic<bool> retry_now_ = false;
  std::atomic<Index> parent_index_ = 0;
  std::atomic<uint64_t> received_bytes_ = 0;

  Mutex stop_mu_;
  Mutex frame_mu_;  // Held while a frame is applied.

  mutable Mutex mu_;
  std::shared_ptr<Peer> parent_ ABSL_GUARDED_BY(mu_);
  bool overflowing_ ABSL_GUARDED_BY(mu_) = false;
  int surveys_outdone_ ABSL_GUARDED_BY(mu_) = 0;  // In a row, that found a better parent.
  std::shared_ptr<Peer> move_to_ ABSL_GUARDED_BY(mu_);

  // Used only by the thread.
  std::string remembered_parent_;
  std::set<std::string> tried_;
  std::set<std::string> lacking_log_;  // Each is passed over once.
  // The other nodes of the loop that ended the last attempt. They are still reported as ancestors,
  // so that they see the loop too: one of them may have another upstream.
  std::vector<uint64_t> loop_;
  std::map<std::string, std::string> failures_;  // By address, since following last worked.
  Deadline bounded_until_ = Deadline::Never();

  uint64_t surveys_ = 0;        // Used only by the survey.
  std::set<uint64_t> clashes_;  // Likewise.
  PeriodicTask survey_;
  std::thread thread_;
};

}  // namespace qs::internal
