#include "lib/replication/follower.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "lib/db/succession.h"
#include "lib/replication/age_field.h"
#include "lib/replication/frame_applier.h"
#include "lib/replication/last_parent.h"
#include "lib/util/backoff.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(1);
// How long a choice waits for probes. Peers that answer later are weighed by the next survey.
constexpr absl::Duration kProbeWait = absl::Milliseconds(300);
// After this long without a parent, one with too many children is better than none.
constexpr absl::Duration kBoundedFor = absl::Seconds(3);

}  // namespace

Follower::Follower(Core& core, std::unique_ptr<PeerSet> upstreams, FollowOptions options,
                   std::optional<Window> window)
    : core_(core),
      upstreams_(std::move(upstreams)),
      options_(options),
      window_(window),
      choice_(core.id(), /*replica=*/!window, options),
      prober_(core, *upstreams_),
      survey_(core.runtime(), absl::Seconds(1), [this] { Survey(); }) {}

void Follower::Start() {
  if (!upstreams_->configured())
    return core_.topology().set_upstream({.error = "it has no upstreams"});
  upstreams_->Start(core_, [this] { RetryNow(); });
  retry_now_ = false;
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "qs-follower");
    Run();
  });
}

absl::Status Follower::Promote(uint64_t min_generation) {
  absl::Status status;
  {
    MutexLock lock(frame_mu_);
    status = PromoteCore(core_, min_generation);
  }
  if (core_.role() != Role::kRoot) return status;
  RetryNow();
  Stop();
  parent_index_ = 0;
  core_.topology().set_upstream({});
  return status;
}

void Follower::Stop() {
  MutexLock lock(stop_mu_);
  survey_.Stop();
  upstreams_->Close();
  if (thread_.joinable()) thread_.join();
  prober_.Stop();
}

void Follower::RetryNow() {
  retry_now_ = true;
  waiter_.Wake();
}

uint64_t Follower::Lag() const {
  const Index index = core_.index();
  return std::max(parent_index_.load(), index) - index;
}

void Follower::Report(NodeStats& stats) {
  stats.lag_entries = Lag();
  stats.replicated_bytes = received_bytes_;
}

void Follower::Describe(TreeNode& self) const {
  self.lag_entries = Lag();
  MutexLock lock(mu_);
  if (parent_ != nullptr) self.round_trip = prober_.Recall(parent_).probe.round_trip;
}

void Follower::Run() {
  absl::Duration pause = kShortestPause;
  bounded_until_ = Deadline::After(kBoundedFor);
  while (!Finished()) {
    absl::Duration wait = Jitter(pause, core_.runtime().RandomId());
    std::optional<Attempt> attempt = Choose();
    if (attempt) {
      retry_now_ = false;
      loop_.clear();
      const std::string& address = attempt->upstream->address();
      Deadline start = Deadline::Now();
      const Position position = core_.position();
      absl::Status status =
          Follow(*attempt, /*snapshot=*/position.generation == 0 || position.damaged);
      if (attempt->lacks_log && WorthAskingOthers(*attempt->upstream)) {
        SetParent(nullptr, false);
        continue;
      }
      if (absl::IsOutOfRange(status) || (!position.damaged && !core_.db().damage().ok())) {
        core_.Log(LogLevel::kWarning, Message(Annotate(status, "resyncing from " + address)));
        start = Deadline::Now();
        status = Follow(*attempt, /*snapshot=*/true);
      }
      SetParent(nullptr, false);
      if (Finished()) return;
      if (status.ok()) continue;  // It is moving to a better parent.
      NoteFailure(address, status);
      if (absl::IsFailedPrecondition(status) || absl::IsDataLoss(status)) {
        prober_.Penalize(attempt->upstream);
        prober_.ProbeOne(attempt->upstream);  // It may be a root that has yet to be deposed.
      }

      if (attempt->advanced || start.elapsed() > kLongestPause) pause = kShortestPause;
      wait = Jitter(kShortestPause, core_.runtime().RandomId());
      // A copy that fails here, say for want of disk, must not keep the parent sending all day.
      if (attempt->copying && !absl::IsUnavailable(status)) {
        wait += std::min(start.elapsed(), absl::Minutes(1));
      }
    } else {
      pause = std::min(2 * pause, kLongestPause);
    }
    waiter_.Await([this] { return retry_now_.load(); }, Deadline::After(wait));
    if (!attempt) retry_now_ = false;  // Otherwise it also ends the pause between two rounds.
  }
}

std::optional<Follower::Attempt> Follower::Choose() {
  {
    MutexLock lock(mu_);
    if (move_to_ != nullptr) {
      tried_ = {move_to_->address()};
      const bool bounded = move_to_->listing.discovered && !window_;
      return Attempt{std::exchange(move_to_, nullptr), bounded};
    }
  }
  // The first probe of a peer includes connecting to it, so only the second measures the link.
  const bool choosy = std::ranges::any_of(
      *upstreams_->peers(), [](const auto& peer) { return peer->listing.discovered; });
  for (int round = 0; choosy && tried_.size() <= 1 && round < 2; ++round) {
    prober_.Probe(nullptr, /*widely=*/true);
    prober_.AwaitAnswers(Deadline::After(kProbeWait));
  }
  const std::vector<Candidate> candidates = prober_.candidates();
  for (const auto& [peer, seen] : choice_.Order(candidates)) {
    if (!tried_.insert(peer->address()).second) continue;
    const bool may_bound = peer->listing.discovered && !window_ && candidates.size() > 1;
    const bool full = std::cmp_greater_equal(seen.replica_children, options_.max_children);
    const bool bounded = may_bound && !(full && bounded_until_.passed());
    return Attempt{peer, bounded, may_bound && !bounded};
  }

  std::erase_if(failures_, [&](const auto& failure) { return !tried_.contains(failure.first); });
  tried_.clear();
  for (const auto& [peer, seen] : candidates) {
    if (peer->listing.discovered && !seen.status.ok()) {
      failures_[peer->address()] = Message(Annotate(seen.status, peer->address()));
    }
  }
  NoteFailure("", absl::OkStatus());
  return std::nullopt;
}

bool Follower::WorthAskingOthers(const Peer& upstream) {
  constexpr size_t kMostAsked = 8;
  if (lacking_log_.size() >= kMostAsked || !lacking_log_.insert(upstream.address()).second) {
    return false;
  }
  // They may have been tried earlier in this round, at a time when they could not be reached.
  tried_ = lacking_log_;
  return std::ranges::any_of(choice_.Order(prober_.candidates()), [this](const Candidate& other) {
    return !tried_.contains(other.peer->address());
  });
}

void Follower::NoteFailure(const std::string& address, const absl::Status& status) {
  constexpr size_t kMostReported = 8;
  const std::string failure = Message(Annotate(status, address));
  if (!status.ok() && std::exchange(failures_[address], failure) != failure) {
    // A refusal waits for an operator; the rest passes by itself.
    core_.Log(absl::IsUnavailable(status) ? LogLevel::kWarning : LogLevel::kError,
              "cannot follow " + failure);
  }
  std::vector<std::string> reasons = {upstreams_->trouble()};
  for (const auto& [peer, reason] : failures_) reasons.push_back(reason);
  std::erase(reasons, "");
  if (reasons.empty()) reasons.emplace_back("no upstream can be its parent");
  reasons.resize(std::min(reasons.size(), kMostReported));
  const absl::StatusCode code = status.ok() ? core_.topology().upstream().code : status.code();
  core_.topology().set_upstream(
      {.error = absl::StrJoin(reasons, "; "), .ancestors = loop_, .code = code});
}

void Follower::SetParent(const std::shared_ptr<Peer>& parent, bool overflowing) {
  MutexLock lock(mu_);
  if (parent_ != nullptr) bounded_until_ = Deadline::After(kBoundedFor);
  parent_ = parent;
  overflowing_ = overflowing;
  surveys_outdone_ = 0;
}

void Follower::Survey() {
  std::shared_ptr<Peer> parent;
  bool overflowing = false;
  {
    MutexLock lock(mu_);
    parent = parent_;
    overflowing = overflowing_;
  }
  if (parent == nullptr) return;
  const std::vector<Candidate> candidates = prober_.candidates();

  const bool delisted = std::ranges::count(candidates, parent, &Candidate::peer) == 0;
  const std::optional<Candidate> better =
      choice_.Better(prober_.Recall(parent), overflowing, candidates);
  const std::optional<Candidate> later = choice_.Later(core_.position().generation, candidates);
  ReportClashes(candidates);
  // Other sites matter little to a node that is served in its own.
  prober_.Probe(parent, parent->listing.endpoint.remote || delisted ||
                            core_.freshness().age() > options_.stale_after || ++surveys_ % 16 == 0);

  MutexLock lock(mu_);
  if (parent_ != parent) return;
  surveys_outdone_ = better ? surveys_outdone_ + 1 : 0;
  // The wait differs between nodes, so that each can see what the others have done.
  const int retry = delisted || parent->link->IsLastResort() ? 1 : 2 + core_.id() % 3;
  if (surveys_outdone_ >= retry) move_to_ = better->peer;
  if (later && later->peer != parent) move_to_ = later->peer;
}

void Follower::ReportClashes(const std::vector<Candidate>& candidates) {
  const auto database = core_.db().Current();
  if (!database.ok()) return;
  const std::shared_ptr<const Lineage> ours = (*database)->lineage();
  for (const auto& [peer, seen] : candidates) {
    if (seen.status.ok() && seen.generation > 1 && seen.generation == ours->generation() &&
        seen.generation_id != ours->generation_id() && clashes_.insert(seen.generation_id).second) {
      core_.Log(LogLevel::kError, fmt::format("cannot follow {}: {}", peer->address(),
                                              DescribeClash(seen.generation)));
    }
  }
}

absl::Status Follower::CheckUseful(const Peer& parent, const v1::Frame& frame,
                                   bool caught_up) const {
  const bool stale = !frame.has_age_micros() || AgeOf(frame) > options_.stale_after;
  // A stale parent is still worth what it has, and is better than none.
  if (!stale || !caught_up) return absl::OkStatus();
  // Listed upstreams are simply tried. Of discovered ones there may be many, so probes must tell.
  const std::vector<Candidate> others = prober_.candidates();
  if (std::ranges::none_of(others, [&](const Candidate& other) {
        return other.peer.get() != &parent &&
               (!other.peer->listing.discovered || choice_.IsFit(other));
      }))
    return absl::OkStatus();
  return absl::UnavailableError(fmt::format("the upstream is stale: its view is older than {}",
                                            absl::FormatDuration(options_.stale_after)));
}

absl::Status Follower::Follow(Attempt& attempt, bool snapshot) {
  Peer& upstream = *attempt.upstream;
  v1::FollowRequest request;
  request.set_follower(core_.id());
  request.set_after(core_.index());
  request.set_snapshot(snapshot);
  if (attempt.bounded) request.set_max_children(options_.max_children);
  if (window_) {
    request.set_window_micros(absl::ToInt64Microseconds(window_->age));
    request.set_window_bytes(window_->bytes);
  }
  upstream.link->Connect(Deadline::After(options_.silence_timeout));
  FrameApplier applier(core_, snapshot);
  const std::unique_ptr<FrameStream> stream = upstream.link->Follow(request);

  std::vector<uint64_t> ancestors;
  v1::Frame frame;
  for (bool first = true;; first = false) {
    absl::StatusOr<bool> arrived = stream->Read(frame, Deadline::After(options_.silence_timeout));
    if (arrived.ok() && !*arrived) {
      // It may be this process that was frozen, with frames waiting.
      arrived = stream->Read(frame, Deadline::After(kShortestPause));
    }
    attempt.lacks_log = absl::IsOutOfRange(arrived.status());
    QS_RETURN_IF_ERROR(arrived.status());
    if (!*arrived) {
      return absl::UnavailableError(fmt::format("the upstream was silent for {}",
                                                absl::FormatDuration(options_.silence_timeout)));
    }
    received_bytes_ += frame.ByteSizeLong();
    const Index before = core_.index();
    if (const auto self = std::ranges::find(frame.path(), core_.id()); self != frame.path().end()) {
      loop_.assign(self + 1, frame.path().end());
    }
    {
      MutexLock lock(frame_mu_);
      if (Finished()) return ClosedError();
      QS_RETURN_IF_ERROR(applier.Accept(frame, prober_.ClockOf(attempt.upstream)));
    }
    if (!window_ && !upstream.link->IsLastResort() && !applier.copying() &&
        std::exchange(remembered_parent_, upstream.address()) != upstream.address()) {
      RememberParent(core_, upstream.listing.endpoint);
    }

    if (const absl::Status damage = core_.db().damage(); !damage.ok() && !applier.copying()) {
      return absl::OutOfRangeError(damage.message());
    }

    parent_index_ = frame.index();
    attempt.advanced |= core_.index() != before;
    attempt.copying = (attempt.copying || frame.has_records()) && !frame.has_end();
    if (frame.has_end() || frame.has_entries()) lacking_log_.erase(upstream.address());
    if (frame.has_end()) {
      lacking_log_.clear();
      core_.Log(LogLevel::kInfo, fmt::format("loaded a snapshot at index {} from {}", core_.index(),
                                             upstream.address()));
    }
    QS_RETURN_IF_ERROR(CheckUseful(upstream, frame, applier.caught_up()));

    // A first frame alone proves little if the next one fails as it did last time.
    const bool working = !first || applier.caught_up();
    if (working && !std::ranges::equal(ancestors, frame.path())) {
      if (ancestors.empty()) {
        core_.Log(LogLevel::kInfo, "following " + upstream.address());
        failures_.clear();
        SetParent(attempt.upstream, attempt.overflowing);
        survey_.Request();
      }
      ancestors.assign(frame.path().begin(), frame.path().end());
      core_.topology().set_upstream({upstream.address(), "", ancestors});
    }
    if (frame.body_case() == v1::Frame::BODY_NOT_SET) core_.notifier().RequestHeartbeat();
    // A parent that has served well does not count against the next choice.
    if (applier.caught_up() && !first && tried_.size() > 1) tried_ = {upstream.address()};

    MutexLock lock(mu_);
    if (move_to_ != nullptr && !attempt.copying) return absl::OkStatus();
  }
}

}  // namespace qs::internal
