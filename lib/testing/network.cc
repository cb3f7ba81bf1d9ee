#include "lib/testing/network.h"

#include <algorithm>
#include <utility>

#include "lib/db/node_access.h"
#include "lib/replication/log_sender.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {

struct Network::Served {
  explicit Served(std::shared_ptr<Core> core) : source(std::move(core), limiter) {}

  SnapshotLimiter limiter{INT_MAX, UINT64_MAX};
  ReplicationSource source;
};

// Runs the parent's log sender on the follower's thread.
class Network::LocalStream final : public FrameStream {
 public:
  LocalStream(Network& network, std::string from, std::string to, const v1::FollowRequest& request,
              const std::atomic<bool>& link_closed)
      : network_(network), from_(std::move(from)), to_(std::move(to)), link_closed_(link_closed) {
    MutexLock lock(network_.mu_);
    Host& host = network_.hosts_[from_];
    host.progress = {host.progress.attempts + 1, false};
    network_.progressed_.NotifyAll();
    parent_ = network_.Reach(from_, to_);
    if (!parent_.ok()) return;
    sender_ = &blocking_.emplace((*parent_)->source, request).sender();
    sender_->Limit(host.hold);
    network_.senders_[sender_] = {from_, to_};
  }

  ~LocalStream() override {
    MutexLock lock(network_.mu_);
    network_.hosts_[from_].progress.settled = false;
    network_.senders_.erase(sender_);
  }

  absl::StatusOr<bool> Read(v1::Frame& frame, Deadline deadline) override {
    QS_RETURN_IF_ERROR(parent_.status());
    if (link_closed_) return ClosedError();
    {
      MutexLock lock(network_.mu_);
      QS_RETURN_IF_ERROR(network_.Reach(from_, to_).status());
      Host& host = network_.hosts_[from_];
      // Asking for the next frame shows that the follower has dealt with the last.
      if (idle_since_nudge_ == host.nudges) {
        host.progress.settled = true;
        network_.progressed_.NotifyAll();
      }
      if (nudges_ != host.nudges) sender_->RequestHeartbeat();
      nudges_ = host.nudges;
    }
    absl::StatusOr<bool> filled = blocking_->Next(frame, deadline);
    if (absl::IsCancelled(filled.status())) return absl::UnavailableError("the node is closing");
    if (!filled.value_or(false)) return filled;

    MutexLock lock(network_.mu_);
    QS_RETURN_IF_ERROR(network_.Reach(from_, to_).status());
    if (frame.has_begin() && frame.begin().index() > network_.hosts_[from_].hold) {
      return absl::UnavailableError("the snapshot is beyond the index that the node is held at");
    }
    // A heartbeat is sent only when there is nothing else, except as the first frame.
    const bool idle = !std::exchange(first_, false) && frame.body_case() == v1::Frame::BODY_NOT_SET;
    idle_since_nudge_ = idle ? std::optional(nudges_) : std::nullopt;
    if (!idle && nudges_ > 0 && !network_.hosts_[from_].progress.settled)
      sender_->RequestHeartbeat();
    return true;
  }

 private:
  Network& network_;
  const std::string from_;
  const std::string to_;
  const std::atomic<bool>& link_closed_;
  absl::StatusOr<std::shared_ptr<Served>> parent_;
  std::optional<BlockingLogSender> blocking_;
  LogSender* sender_ = nullptr;  // That of `blocking_`.
  bool first_ = true;
  uint64_t nudges_ = 0;  // As of the start of the last Read.
  std::optional<uint64_t> idle_since_nudge_;
};

class Network::LocalLink final : public Link {
 public:
  LocalLink(Network& network, std::string from, std::string to)
      : network_(network), from_(std::move(from)), to_(std::move(to)) {}

  void Connect(Deadline /*deadline*/) override {}

  std::unique_ptr<FrameStream> Follow(const v1::FollowRequest& request) override {
    return std::make_unique<LocalStream>(network_, from_, to_, request, closed_);
  }

  // A timer enforces the deadline, since the request may never get a thread: all those of the pool
  // may be relays that are waiting for replies.
  Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, OnReply done) override {
    const OnReply once = [done = std::move(done), called = std::make_shared<std::atomic<bool>>()](
                             absl::StatusOr<v1::FetchReply> reply) {
      if (!called->exchange(true)) done(std::move(reply));
    };
    const TimerId timer = Runtime::System().RunAt(
        deadline, [once] { once(absl::DeadlineExceededError("no reply in time")); });
    MutexLock lock(network_.mu_);
    Runtime::System().RunSoon(
        Pool::kBackground,
        [request, once, timer, replica = closed_ ? ClosedError() : network_.Reach(from_, to_)] {
          v1::FetchReply reply;
          const absl::Status status =
              replica.ok() ? (*replica)->source.Fetch(request, reply) : replica.status();
          Runtime::System().CancelTimer(timer);
          status.ok() ? once(std::move(reply)) : once(status);
        });
    return [] {};
  }

  void Close() override {
    closed_ = true;
    MutexLock lock(network_.mu_);
    for (const auto& [sender, ends] : network_.senders_) {
      if (ends.follower == from_) sender->Cancel();
    }
  }

 private:
  Network& network_;
  const std::string from_;
  const std::string to_;
  std::atomic<bool> closed_ = false;
};

Network::Network() = default;
Network::~Network() = default;

Dialer Network::DialerFor(const std::string& name) {
  return [this, name](const std::string& address) {
    return std::make_unique<LocalLink>(*this, name, address);
  };
}

void Network::Serve(const std::string& name, const Node& node) {
  MutexLock lock(mu_);
  hosts_[name].served = std::make_shared<Served>(NodeAccess::CoreOf(node));
}

absl::StatusOr<std::shared_ptr<Network::Served>> Network::Reach(const std::string& from,
                                                                const std::string& to) {
  const Host& target = hosts_[to];
  if (target.served == nullptr) return absl::UnavailableError("no node has that address");
  if (!target.connected || !hosts_[from].connected) return absl::UnavailableError("disconnected");
  return target.served;
}

void Network::SetConnected(const std::string& name, bool connected) {
  MutexLock lock(mu_);
  hosts_[name].connected = connected;
  for (const auto& [sender, ends] : senders_) {
    if (!connected && (ends.follower == name || ends.parent == name)) sender->Cancel();
  }
}

void Network::SetHold(const std::string& name, Index index) {
  MutexLock lock(mu_);
  hosts_[name].hold = index;
  for (const auto& [sender, ends] : senders_) {
    if (ends.follower == name) sender->Limit(index);
  }
}

void Network::Nudge(const std::string& name) {
  MutexLock lock(mu_);
  ++hosts_[name].nudges;
  hosts_[name].progress.settled = false;
  for (const auto& [sender, ends] : senders_) {
    if (ends.follower == name) sender->RequestHeartbeat();
  }
}

Network::Progress Network::AwaitProgress(const std::string& name, uint64_t attempts,
                                         Deadline deadline) {
  MutexLock lock(mu_);
  const Progress& progress = hosts_[name].progress;
  while (!progress.settled && progress.attempts <= attempts && progressed_.Wait(mu_, deadline)) {
  }
  return progress;
}

}  // namespace qs::internal
