#include "tests/campaign/wires.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"
#include "qs/v1/replication.pb.h"

namespace qs::campaign {

using internal::Deadline;

constexpr absl::Duration kPoll = absl::Milliseconds(2);

struct Wires::Troubles {
  std::mutex mu;
  std::map<std::string, Trouble> by_node;
};

struct Wires::Route {
  // Whether something sent at `sent` has arrived by now, or why it never will.
  absl::StatusOr<bool> Arrived(Deadline sent) const {
    if (closed) return internal::ClosedError();
    const std::lock_guard lock(troubles->mu);
    const Trouble& near = troubles->by_node[from];
    const Trouble& far = troubles->by_node[to];
    if (near.cut_from == to || far.cut_from == from) return absl::UnavailableError("partitioned");
    return !near.frozen && !far.frozen && sent.elapsed() >= near.delay + far.delay;
  }

  const std::shared_ptr<Troubles> troubles;
  const std::string from;
  const std::string to;
  std::atomic<bool> closed = false;
};

class Wires::TroubledStream final : public internal::FrameStream {
 public:
  TroubledStream(const Route& route, std::unique_ptr<FrameStream> stream)
      : route_(route), stream_(std::move(stream)) {}

  absl::StatusOr<bool> Read(v1::Frame& frame, Deadline deadline) override {
    if (!sent_) {
      absl::StatusOr<bool> read = stream_->Read(in_flight_, deadline);
      if (!read.value_or(false)) return read;
      sent_ = Deadline::Now();
    }
    while (true) {
      QS_ASSIGN_OR_RETURN(const bool arrived, route_.Arrived(*sent_));
      if (arrived) break;
      if (deadline.passed()) return false;
      absl::SleepFor(kPoll);
    }
    sent_.reset();
    frame.Swap(&in_flight_);
    return true;
  }

 private:
  const Route& route_;
  const std::unique_ptr<FrameStream> stream_;
  v1::Frame in_flight_;
  std::optional<Deadline> sent_;
};

class Wires::TroubledLink final : public internal::Link {
 public:
  TroubledLink(std::shared_ptr<Route> route, std::unique_ptr<Link> link)
      : route_(std::move(route)), link_(std::move(link)) {}

  void Connect(Deadline deadline) override { link_->Connect(deadline); }

  std::unique_ptr<internal::FrameStream> Follow(const v1::FollowRequest& request) override {
    return std::make_unique<TroubledStream>(*route_, link_->Follow(request));
  }

  Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, OnReply done) override {
    return link_->Fetch(request, deadline,
                        [route = route_, deadline, done](absl::StatusOr<v1::FetchReply> reply) {
                          Deliver(std::make_shared<Reply>(
                              Reply{route, Deadline::Now(), deadline, done, std::move(reply)}));
                        });
  }

  void Close() override {
    route_->closed = true;
    link_->Close();
  }

 private:
  struct Reply {
    std::shared_ptr<Route> route;
    Deadline sent;
    Deadline deadline;
    OnReply done;
    absl::StatusOr<v1::FetchReply> body;
  };

  static void Deliver(const std::shared_ptr<Reply>& reply) {
    const absl::StatusOr<bool> arrived = reply->route->Arrived(reply->sent);
    if (!arrived.ok()) return reply->done(arrived.status());
    if (*arrived) return reply->done(std::move(reply->body));
    if (reply->deadline.passed()) return reply->done(absl::DeadlineExceededError("no reply"));
    internal::Runtime::System().RunAt(Deadline::After(kPoll), [reply] { Deliver(reply); });
  }

  const std::shared_ptr<Route> route_;
  const std::unique_ptr<Link> link_;
};

Wires::Wires() : troubles_(std::make_shared<Troubles>()) {}

internal::Dialer Wires::DialerFor(const std::string& name) {
  return [this, name](const std::string& to) -> absl::StatusOr<std::unique_ptr<internal::Link>> {
    QS_ASSIGN_OR_RETURN(std::unique_ptr<internal::Link> link, network_.DialerFor(name)(to));
    return std::make_unique<TroubledLink>(std::shared_ptr<Route>(new Route{troubles_, name, to}),
                                          std::move(link));
  };
}

void Wires::Set(const std::string& name, Trouble trouble) {
  const std::lock_guard lock(troubles_->mu);
  troubles_->by_node[name] = std::move(trouble);
}

}  // namespace qs::campaign
