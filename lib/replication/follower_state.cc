#include "lib/replication/follower_state.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/util/check.h"
#include "lib/util/status.h"

namespace qs::internal {

FollowerState::Attempt FollowerState::Begin(Attempt attempt, absl::Duration now) {
  QS_DCHECK(!current_ && parent_ == nullptr);
  current_ = Progress{attempt, now};
  return attempt;
}

std::optional<FollowerState::Attempt> FollowerState::Choose(const Candidates& candidates,
                                                            absl::Duration now) {
  if (move_to_ != nullptr) {
    tried_ = {move_to_->address()};
    const bool bounded = replica_ && move_to_->listing.discovered;
    return Begin({std::exchange(move_to_, nullptr), bounded}, now);
  }
  for (const auto& [peer, probe] : choice_.Order(candidates)) {
    if (!tried_.insert(peer->address()).second) continue;
    const bool limited = replica_ && peer->listing.discovered && candidates.size() > 1;
    const bool overflowing = limited && now >= may_overflow_at_ &&
                             std::cmp_greater_equal(probe.replica_children, options_.max_children);
    return Begin({peer, limited && !overflowing, overflowing}, now);
  }
  return std::nullopt;
}

absl::Duration FollowerState::EndRound(const Candidates& candidates, uint64_t random) {
  std::erase_if(failures_, [&](const auto& failure) { return !tried_.contains(failure.first); });
  tried_.clear();
  for (const auto& [peer, probe] : candidates) {
    if (peer->listing.discovered && !probe.status.ok()) {
      failures_[peer->address()] = Message(Annotate(probe.status, peer->address()));
    }
  }
  return Jitter(between_rounds_.Next(), random);
}

absl::StatusOr<FollowerState::FrameActions> FollowerState::OnFrame(
    const v1::Frame& frame, Applied applied, absl::FunctionRef<Candidates()> candidates) {
  QS_DCHECK(current_);
  Progress& progress = *current_;
  const std::shared_ptr<Peer>& upstream = progress.attempt.upstream;
  const bool first = std::exchange(progress.first_frame, false);
  progress.advanced |= applied.advanced;
  progress.mid_snapshot = (progress.mid_snapshot || frame.has_records()) && !frame.has_end();
  if (frame.has_entries()) lacking_log_.erase(upstream->address());
  if (frame.has_end()) lacking_log_.clear();

  // A stale parent is left only once it has nothing more to give, and only if there is another to
  // try. Any listed upstream is worth a try; a discovered one must look fit, as there may be many.
  const bool stale = !frame.has_age_micros() || AgeOf(frame) > options_.stale_after;
  const auto worth_a_try = [&](const Candidate& other) {
    return other.peer != upstream && (!other.peer->listing.discovered || choice_.IsFit(other));
  };
  if (stale && applied.caught_up && std::ranges::any_of(candidates(), worth_a_try)) {
    return absl::UnavailableError(fmt::format("the upstream is stale: its view is older than {}",
                                              absl::FormatDuration(options_.stale_after)));
  }

  FrameActions actions{.leave = move_to_ != nullptr && !progress.mid_snapshot};
  // The first frame has no entries, so it does not show that the upstream's entries will apply.
  if ((!first || applied.caught_up) && !std::ranges::equal(progress.ancestors, frame.path())) {
    actions.attached = progress.ancestors.empty();
    actions.new_ancestors = true;
    progress.ancestors.assign(frame.path().begin(), frame.path().end());
  }
  if (actions.attached) {
    failures_.clear();
    parent_ = upstream;
    ticks_with_better_parent_ = 0;
  }
  // A new round starts with a parent that works, so that all the others are tried when it fails.
  if (applied.caught_up && !first && tried_.size() > 1) tried_ = {upstream->address()};
  return actions;
}

bool FollowerState::AskOthersForLog(const Candidates& candidates) {
  constexpr size_t kMostAsked = 8;
  const std::string& address = current_->attempt.upstream->address();
  if (lacking_log_.size() >= kMostAsked || !lacking_log_.insert(address).second) return false;
  // The others may have been tried earlier in this round, when they could not be reached.
  tried_ = lacking_log_;
  return std::ranges::any_of(choice_.Order(candidates), [this](const Candidate& other) {
    return !tried_.contains(other.peer->address());
  });
}

FollowerState::EndActions FollowerState::OnStreamEnd(const absl::Status& status, Resync resync,
                                                     const Candidates& candidates,
                                                     absl::Duration now, uint64_t random) {
  QS_DCHECK(current_);
  const bool wants_snapshot = resync != Resync::kNotNeeded && !current_->resyncing;
  if (wants_snapshot && !(resync == Resync::kLogTrimmed && AskOthersForLog(candidates))) {
    current_->started = now;
    current_->resyncing = current_->first_frame = true;
    current_->ancestors.clear();
    return {EndActions::Next::kResync};
  }
  const Progress ended = *std::exchange(current_, std::nullopt);
  if (std::exchange(parent_, nullptr) != nullptr) may_overflow_at_ = now + kOverflowAfter;
  if (status.ok() || wants_snapshot) return {EndActions::Next::kChoose};

  const absl::Duration lasted = now - ended.started;
  if (ended.advanced || lasted > kLongestPause) between_rounds_.Reset();
  absl::Duration pause = Jitter(kShortestPause, random);
  // A snapshot that fails at this end, say for want of disk, would fail again. Waiting for as long
  // as it took keeps the parent from sending snapshots all day.
  if (ended.mid_snapshot && !absl::IsUnavailable(status)) {
    pause += std::min(lasted, absl::Minutes(1));
  }
  const std::string& address = ended.attempt.upstream->address();
  const std::string failure = Message(Annotate(status, address));
  return {.next = EndActions::Next::kBackOff,
          .pause = pause,
          .new_failure = std::exchange(failures_[address], failure) != failure,
          .penalize = absl::IsFailedPrecondition(status) || absl::IsDataLoss(status)};
}

bool FollowerState::OnTick(const Candidate& parent, const Candidates& candidates,
                           uint64_t generation, absl::Duration age) {
  QS_DCHECK(current_ && parent.peer == parent_);
  const bool delisted = std::ranges::count(candidates, parent_, &Candidate::peer) == 0;
  const std::optional<Candidate> better =
      choice_.Better(parent, current_->attempt.overflowing, candidates);
  ticks_with_better_parent_ = better ? ticks_with_better_parent_ + 1 : 0;
  // Nodes wait for different numbers of ticks, so that they do not all move to one parent at once.
  const uint64_t wait = delisted || parent_->link->IsLastResort() ? 1 : 2 + self_ % 3;
  if (ticks_with_better_parent_ >= wait) move_to_ = better->peer;
  const std::optional<Candidate> later = choice_.Later(generation, candidates);
  if (later && later->peer != parent_) move_to_ = later->peer;
  // Other sites matter little to a node that is served well in its own.
  return parent_->listing.endpoint.remote || delisted || age > options_.stale_after ||
         ++ticks_ % 16 == 0;
}

}  // namespace qs::internal
