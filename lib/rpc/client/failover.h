// Which of a Client's servers a call goes to, and where it goes next.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lib/discovery/endpoint_pool.h"
#include "lib/rpc/client/generation_survey.h"
#include "lib/rpc/client/remote_node.h"
#include "lib/util/process.h"
#include "qs/client.h"

namespace qs::internal {

// Stays with one server until it fails. Thread-safe.
class Failover {
 public:
  using Nodes = std::vector<std::shared_ptr<RemoteNode>>;

  using Send = absl::FunctionRef<absl::StatusOr<Index>(RemoteNode&, const v1::Ticket&, Deadline)>;

  // Checks the addresses and sends nothing, so it also serves to validate options. Names are looked
  // up from the first call on.
  static absl::StatusOr<std::shared_ptr<Failover>> Open(const ClientOptions& options);
  explicit Failover(absl::Duration timeout) : timeout_(timeout) {}

  // In the order in which to try them; never empty. Waits only for names' first look-up.
  // Every call starts here, so this is what fails in a forked child.
  absl::StatusOr<Nodes> Candidates(Deadline deadline = Deadline::Now());
  // Calls `then` with the order for a read, by `deadline`. It must not block.
  void BeforeRead(Deadline deadline, std::function<void(absl::StatusOr<Nodes>)> then);

  // One read's way through the servers, each of which it tries at most once.
  class Route {
   public:
    Route(Nodes nodes, Deadline deadline);

    const std::shared_ptr<RemoteNode>& node() const { return nodes_[next_]; }
    // How long to wait for this server. It may be frozen, so some time is kept for the others.
    absl::Duration share() const;

   private:
    friend class Failover;

    Nodes nodes_;
    size_t next_ = 0;
    Deadline deadline_;
    absl::Duration least_share_;
  };

  // If another server may do better than `status`, sends this one to the back of the line.
  // Returns whether the route has moved to another.
  bool MoveOn(Route& route, const absl::Status& status);

  // Returns the first answer of `attempt(node, timeout)`.
  template <typename Attempt>
  auto Read(absl::Duration timeout, Attempt attempt)
      -> decltype(attempt(std::declval<const std::shared_ptr<RemoteNode>&>(), timeout)) {
    const Deadline deadline = Deadline::After(timeout);
    QS_ASSIGN_OR_RETURN(Nodes nodes, Candidates(deadline));
    if (!several_) return attempt(nodes.front(), timeout);
    generations_.BeforeRead(nodes, deadline);
    for (Route route(LatestFirst(std::move(nodes)), deadline);;) {
      auto result = attempt(route.node(), route.share());
      if (!MoveOn(route, result.status())) return result;
    }
  }

  // Returns the first answer of `open(node)`, which starts a stream, on a server that has all that
  // the client has seen.
  template <typename Open>
  auto OpenStream(absl::Duration timeout, Open open) {
    return Read(
        timeout,
        [&](const std::shared_ptr<RemoteNode>& node, absl::Duration share) -> decltype(open(node)) {
          if (several_) QS_RETURN_IF_ERROR(Probe(*node, share));
          return open(node);
        });
  }

  // Finds such a server without blocking, and calls `then`, which must keep this alive.
  using OnNode = std::function<void(absl::StatusOr<std::shared_ptr<RemoteNode>>)>;
  void FindForStream(Deadline deadline, OnNode then);

  // Sends a write of about `bytes` until a root has decided it.
  absl::StatusOr<Index> Write(size_t bytes, Send send);

  Index index() const { return Abandoned() ? 0 : progress_->get().index; }
  void Close();
  bool closed() const { return pool_->closed(); }

 private:
  using Pool = EndpointPool<RemoteNode>;

  void StartLookUps();
  static absl::Status Probe(RemoteNode& node, absl::Duration timeout);
  void ProbeInTurn(const std::shared_ptr<Route>& route, const OnNode& then);
  void Demote(RemoteNode& node);
  // Sends the servers of a replaced generation to the back of the line, and returns the new order.
  Nodes LatestFirst(Nodes nodes);

  const absl::Duration timeout_;
  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  // False if there can only ever be one server, and then calls take no precautions for a change.
  bool several_ = false;
  GenerationSurvey generations_;
  Mutex reorder_mu_;
  std::once_flag look_ups_started_;
  std::unique_ptr<Pool> pool_;
};

}  // namespace qs::internal
