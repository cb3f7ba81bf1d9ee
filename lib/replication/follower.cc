#include "lib/replication/follower.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "lib/base/status.h"
#include "lib/replication/intake.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(1);

// Between half and all of it, so that the children of a failed parent do not return together.
absl::Duration Jitter(absl::Duration pause) {
  return pause / 2 + pause * static_cast<int64_t>(RandomId() % 1000) / 2000;
}

}  // namespace

Follower::Follower(Core& core, std::vector<Peer> upstreams, FollowOptions options,
                   std::optional<Window> window)
    : core_(core),
      upstreams_(std::move(upstreams)),
      options_(options),
      window_(window),
      failures_(upstreams_.size()) {}

void Follower::Start() {
  if (upstreams_.empty()) return core_.SetAttachment({.error = "it has no upstreams"});
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "qs-follower");
    Run();
  });
}

void Follower::Stop() {
  for (Peer& upstream : upstreams_) upstream.link->Close();
  if (thread_.joinable()) thread_.join();
}

void Follower::RetryNow() {
  retry_now_ = true;
  core_.Wake();
}

void Follower::Report(NodeStats& stats) {
  stats.lag_entries = std::max(parent_index_.load(), stats.position.index) - stats.position.index;
  stats.replicated_bytes = received_bytes_;
}

void Follower::Run() {
  absl::Duration pause = kShortestPause;
  for (size_t turn = 0; !core_.closed(); ++turn) {
    Peer& upstream = upstreams_[turn % upstreams_.size()];
    advanced_ = copied_ = false;
    Deadline start = Deadline::Now();
    const bool empty = core_.position().generation == 0;
    absl::Status status = Follow(upstream, /*snapshot=*/empty);
    if (absl::IsOutOfRange(status)) {
      core_.Log(LogLevel::kWarning,
                Message(Annotate(status, "resyncing from " + upstream.address)));
      start = Deadline::Now();
      status = Follow(upstream, /*snapshot=*/true);
    }
    if (core_.closed()) return;
    NoteFailure(upstream, status);

    if (advanced_ || start.elapsed() > kLongestPause) pause = kShortestPause;
    absl::Duration wait = Jitter(pause);
    if ((turn + 1) % upstreams_.size() == 0) pause = std::min(2 * pause, kLongestPause);
    // A copy that fails here, say for want of disk, must not keep the parent sending all day.
    if (copied_ && !absl::IsUnavailable(status)) {
      wait += std::min(start.elapsed(), absl::Minutes(1));
    }
    core_.Await([this] { return retry_now_.load(); }, Deadline::After(wait));
    retry_now_ = false;
  }
}

void Follower::NoteFailure(const Peer& upstream, const absl::Status& status) {
  std::string& last = failures_[&upstream - upstreams_.data()];
  const std::string failure = Message(Annotate(status, upstream.address));
  if (std::exchange(last, failure) != failure) {
    // A refusal waits for an operator; the rest passes by itself.
    core_.Log(absl::IsUnavailable(status) ? LogLevel::kWarning : LogLevel::kError,
              "cannot follow " + failure);
  }
  std::vector<std::string> all = failures_;
  std::erase(all, "");
  core_.SetAttachment({.error = absl::StrJoin(all, "; "), .code = status.code()});
}

absl::Status Follower::CheckUseful(const v1::Frame& frame, bool caught_up) const {
  const bool stale =
      !frame.has_age_micros() || absl::Microseconds(frame.age_micros()) > options_.stale_after;
  // A stale parent is still worth what it has, and is better than none.
  if (!stale || !caught_up || upstreams_.size() == 1) return absl::OkStatus();
  return absl::UnavailableError(fmt::format("the upstream is stale: its view is older than {}",
                                            absl::FormatDuration(options_.stale_after)));
}

absl::Status Follower::Follow(Peer& upstream, bool snapshot) {
  v1::FollowRequest request;
  request.set_after(core_.index());
  request.set_snapshot(snapshot);
  if (window_) {
    request.set_window_micros(absl::ToInt64Microseconds(window_->age));
    request.set_window_bytes(window_->bytes);
  }
  upstream.link->Connect(Deadline::After(options_.silence_timeout));
  Intake intake(core_, snapshot);
  const std::unique_ptr<FrameStream> stream = upstream.link->Follow(request);

  std::vector<uint64_t> ancestors;
  v1::Frame frame;
  for (bool first = true;; first = false) {
    QS_ASSIGN_OR_RETURN(bool arrived,
                        stream->Read(frame, Deadline::After(options_.silence_timeout)));
    if (!arrived) {
      // It may be this process that was frozen, with frames waiting.
      QS_ASSIGN_OR_RETURN(arrived, stream->Read(frame, Deadline::After(kShortestPause)));
    }
    if (!arrived) {
      return absl::UnavailableError(fmt::format("the upstream was silent for {}",
                                                absl::FormatDuration(options_.silence_timeout)));
    }
    received_bytes_ += frame.ByteSizeLong();
    const Index before = core_.index();
    QS_RETURN_IF_ERROR(intake.Accept(frame));
    // Every age on this stream would be too high by as much.
    if (intake.round_trip() > options_.silence_timeout) {
      return absl::UnavailableError("the upstream was slow to answer");
    }

    parent_index_ = frame.index();
    advanced_ |= core_.index() != before;
    copied_ = (copied_ || frame.has_records()) && !frame.has_end();
    if (frame.has_end()) {
      core_.Log(LogLevel::kInfo, fmt::format("loaded a snapshot at index {} from {}", core_.index(),
                                             upstream.address));
    }
    QS_RETURN_IF_ERROR(CheckUseful(frame, intake.caught_up()));

    // A first frame alone proves little if the next one fails as it did last time.
    const bool working = !first || intake.caught_up();
    if (working && !std::ranges::equal(ancestors, frame.path())) {
      if (ancestors.empty()) core_.Log(LogLevel::kInfo, "following " + upstream.address);
      ancestors.assign(frame.path().begin(), frame.path().end());
      core_.SetAttachment({upstream.address, "", ancestors});
      std::fill(failures_.begin(), failures_.end(), "");
    }
    if (frame.body_case() == v1::Frame::BODY_NOT_SET) core_.Pulse();
  }
}

}  // namespace qs::internal
