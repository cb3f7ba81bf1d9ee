// A follower's decisions: which upstream to try, when to resync, when to move to a better parent,
// and how long to back off. It has no I/O, clock or randomness; Follower supplies all three.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/replication/parent_choice.h"
#include "lib/replication/stream_pump.h"
#include "lib/util/backoff.h"

namespace qs::internal {

// The follower works in rounds, and tries each upstream once in a round. An attempt begins with
// Choose, and lasts until OnStreamEnd returns anything but kResync. `now` is the time since the
// follower started. Not thread-safe.
class FollowerState {
 public:
  using Candidates = std::vector<Candidate>;

  struct Attempt {
    std::shared_ptr<Peer> upstream;
    bool bounded = false;      // The upstream is asked to refuse if it has enough children.
    bool overflowing = false;  // It has enough, and is asked to take this node all the same.
  };
  // What applying a frame has done to the node.
  struct Applied {
    bool advanced = false;
    bool caught_up = false;
  };
  struct FrameActions {
    bool attached = false;       // The upstream has just become the parent.
    bool new_ancestors = false;  // Publish the frame's path.
    bool leave = false;          // End the stream, to move to a better parent.
  };
  struct EndActions {
    enum class Next : uint8_t { kChoose, kResync, kBackOff } next = Next::kChoose;
    absl::Duration pause = {};
    bool new_failure = false;  // It differs from the upstream's last, so it is worth logging.
    bool penalize = false;
  };

  FollowerState(uint64_t self, bool replica, FollowOptions options)
      : self_(self), replica_(replica), options_(options), choice_(self, replica, options) {}

  // Whether the next choice begins a round, and should have fresh probes to go by.
  bool WantsProbes() const { return move_to_ == nullptr && tried_.size() <= 1; }
  // The best upstream that this round has not tried. If there is none, call EndRound.
  std::optional<Attempt> Choose(const Candidates& candidates, absl::Duration now);
  // Returns the pause before the next round.
  absl::Duration EndRound(const Candidates& candidates, uint64_t random);
  // An error ends the stream. The candidates are rarely needed, so they are listed on demand.
  absl::StatusOr<FrameActions> OnFrame(const v1::Frame& frame, Applied applied,
                                       absl::FunctionRef<Candidates()> candidates);
  EndActions OnStreamEnd(const absl::Status& status, Resync resync, const Candidates& candidates,
                         absl::Duration now, uint64_t random);
  // Call it every second while there is a parent, with this node's generation and age. Returns
  // whether the next probes should include other sites.
  bool OnTick(const Candidate& parent, const Candidates& candidates, uint64_t generation,
              absl::Duration age);

  // Null unless a stream is working.
  const std::shared_ptr<Peer>& parent() const { return parent_; }
  // Why upstreams could not be followed, by address, since following last worked.
  const std::map<std::string, std::string>& failures() const { return failures_; }

 private:
  static constexpr absl::Duration kShortestPause = absl::Milliseconds(20);
  static constexpr absl::Duration kLongestPause = absl::Seconds(1);
  // After this long without a parent, one with too many children is better than none.
  static constexpr absl::Duration kOverflowAfter = absl::Seconds(3);

  struct Progress {
    Attempt attempt;
    absl::Duration started;  // Of its latest stream.
    bool resyncing = false;  // That stream is the second, which asks for a snapshot.
    bool advanced = false;
    bool mid_snapshot = false;
    bool first_frame = true;
    std::vector<uint64_t> ancestors = {};  // As last published.
  };

  Attempt Begin(Attempt attempt, absl::Duration now);
  // Whether to ask other upstreams for the log before copying from the one that has trimmed it.
  bool AskOthersForLog(const Candidates& candidates);

  const uint64_t self_;
  const bool replica_;
  const FollowOptions options_;
  const ParentChoice choice_;

  std::optional<Progress> current_;
  std::shared_ptr<Peer> parent_;
  std::shared_ptr<Peer> move_to_;
  std::set<std::string> tried_;        // The addresses tried in this round.
  std::set<std::string> lacking_log_;  // Those whose log was too short. Each is passed over once.
  std::map<std::string, std::string> failures_;
  Backoff between_rounds_{kShortestPause, kLongestPause};
  absl::Duration may_overflow_at_ = kOverflowAfter;
  uint64_t ticks_ = 0;
  uint64_t ticks_with_better_parent_ = 0;  // In a row.
};

}  // namespace qs::internal
