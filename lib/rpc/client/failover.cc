#include "lib/rpc/client/failover.h"

#include <algorithm>
#include <utility>

#include "lib/util/backoff.h"
#include "lib/util/check.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

bool Unreachable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Failover>> Failover::Open(const ClientOptions& options) {
  QS_RETURN_IF_ERROR(EnterProcess());
  std::vector<std::string> addresses = options.addresses;
  if (!options.address.empty() || addresses.empty()) {
    addresses.insert(addresses.begin(), options.address);
  }
  auto self = std::make_shared<Failover>(options.timeout);
  self->several_ = AddressBook::MayBeSeveral(addresses);
  const auto dial = [options, progress = self->progress_, several = self->several_](
                        const Endpoint& endpoint) -> absl::StatusOr<std::shared_ptr<RemoteNode>> {
    QS_ASSIGN_OR_RETURN(auto connection,
                        Connection::Open(endpoint.address, SecurityFor(endpoint, options.security),
                                         options.database));
    return std::make_shared<RemoteNode>(endpoint.address, std::move(connection), progress, several);
  };
  QS_ASSIGN_OR_RETURN(self->pool_,
                      Pool::Open(addresses, options.discovery, dial, Pool::Order::kSticky));
  // Bad credentials are refused now, even if every address is a name. Dialling does not connect.
  if (self->pool_->peers()->empty()) QS_RETURN_IF_ERROR(dial({"localhost:1"}).status());
  return self;
}

void Failover::StartLookUps() {
  std::call_once(look_ups_started_, [this] { pool_->Start(); });
}

absl::StatusOr<Failover::Nodes> Failover::Candidates(Deadline deadline) {
  QS_RETURN_IF_ERROR(CheckProcess());
  StartLookUps();
  QS_ASSIGN_OR_RETURN(const auto peers, pool_->Await(deadline));
  Nodes nodes;
  for (const auto& peer : *peers) nodes.push_back(peer->link);
  if (nodes.front()->TakeStreamFault()) {
    pool_->MoveToBack(*nodes.front());
    std::rotate(nodes.begin(), nodes.begin() + 1, nodes.end());
  }
  return nodes;
}

void Failover::Demote(RemoteNode& node) {
  node.TakeStreamFault();
  pool_->MoveToBack(node);
}

Failover::Nodes Failover::LatestFirst(Nodes nodes) {
  // TakeReplaced tells only one caller, so the others must wait until that one has reordered.
  {
    MutexLock lock(reorder_mu_);
    for (const auto& node : generations_.TakeReplaced(nodes)) pool_->MoveToBack(*node);
  }
  return Candidates().value_or(std::move(nodes));
}

void Failover::BeforeRead(Deadline deadline, std::function<void(absl::StatusOr<Nodes>)> then) {
  StartLookUps();
  pool_->book().first_answer().WaitAsync(deadline, [this, deadline, then = std::move(then)] {
    absl::StatusOr<Nodes> nodes = Candidates();
    if (!nodes.ok() || !several_) return then(std::move(nodes));
    generations_.BeforeRead(*nodes, deadline,
                            [this, then, nodes = *nodes] { then(LatestFirst(nodes)); });
  });
}

// An equal part of the time would, among many servers, be too short for any of them to answer.
Failover::Route::Route(Nodes nodes, Deadline deadline)
    : nodes_(std::move(nodes)),
      deadline_(deadline),
      least_share_(std::min(absl::Seconds(1), deadline.remaining() / 2)) {}

absl::Duration Failover::Route::share() const {
  QS_DCHECK(next_ < nodes_.size());
  const absl::Duration left = deadline_.remaining();
  return std::min(left, std::max(left / static_cast<int64_t>(nodes_.size() - next_), least_share_));
}

bool Failover::MoveOn(Route& route, const absl::Status& status) {
  if (!IsServerFault(status)) return false;
  Demote(*route.node());
  // Once the deadline has passed, the remaining servers are neither tried nor demoted.
  const bool out_of_time = absl::IsDeadlineExceeded(status) && route.deadline_.passed();
  if (out_of_time || route.next_ + 1 == route.nodes_.size()) return false;
  ++route.next_;
  return true;
}

absl::Status Failover::Probe(RemoteNode& node, absl::Duration timeout) {
  return node.Call(&RemoteNode::Stub::WaitFor, v1::WaitForRequest(), timeout).status();
}

void Failover::FindForStream(Deadline deadline, OnNode then) {
  BeforeRead(deadline, [this, deadline, then = std::move(then)](absl::StatusOr<Nodes> nodes) {
    if (!nodes.ok()) return then(nodes.status());
    if (!several_) return then(nodes->front());
    ProbeInTurn(std::make_shared<Route>(*std::move(nodes), deadline), then);
  });
}

void Failover::ProbeInTurn(const std::shared_ptr<Route>& route, const OnNode& then) {
  const std::shared_ptr<RemoteNode> node = route->node();
  node->StartCall<v1::IndexReply>(&RemoteNode::Stub::AsyncWaitFor, v1::WaitForRequest(),
                                  route->share(), [this, route, node, then](const auto& reply) {
                                    if (reply.ok()) return then(node);
                                    if (!MoveOn(*route, reply.status()))
                                      return then(reply.status());
                                    ProbeInTurn(route, then);
                                  });
}

absl::StatusOr<Index> Failover::Write(size_t bytes, Send send) {
  constexpr int64_t kSlowestBytesPerSecond = int64_t{1} << 20;
  const Deadline deadline = Deadline::After(timeout_);
  std::optional<v1::Ticket> ticket;  // Set once a call with it may have committed.
  absl::Status last;
  // A server that is merely slow must get through in the end, so each round waits longer.
  Backoff call_times(absl::Seconds(2), absl::InfiniteDuration());
  for (absl::Duration call_time = call_times.Next();;) {
    QS_ASSIGN_OR_RETURN(const Nodes nodes, Candidates(deadline));
    if (!several_) return send(*nodes.front(), v1::Ticket(), deadline);
    bool retryable = false;
    bool slow = false;
    for (const std::shared_ptr<RemoteNode>& node : nodes) {
      // Asking first also finds a dead server or a replica without putting the batch in doubt.
      const absl::StatusOr<v1::Ticket> offered =
          node->Call(&RemoteNode::Stub::GetTicket, v1::TicketRequest(),
                     std::min(call_time, deadline.remaining()), RemoteNode::kAnyIndex);
      absl::Status status = offered.status();
      if (status.ok()) {
        status = generations_.CheckLeads(*node, nodes, progress_->get().generation, deadline);
      }
      if (status.ok()) {
        const bool resent = ticket.has_value();
        const bool sole_root = !resent && offered->nonce() == 0;
        const absl::Duration time = call_time + absl::Seconds(bytes) / kSlowestBytesPerSecond;
        absl::StatusOr<Index> index =
            send(*node, resent ? *ticket : *offered,
                 sole_root ? deadline : std::min(deadline, Deadline::After(time)));
        status = index.status();
        if (!IsServerFull(status)) {
          if (sole_root || status.ok() || IsRefusal(status)) return index;
          if (!Unreachable(status) && !absl::IsFailedPrecondition(status)) {
            return resent ? Annotate(status, "an earlier try may have committed") : status;
          }
          if (!resent) ticket = *offered;
        }
      }
      if (absl::IsCancelled(status)) return status;
      Demote(*node);
      if (absl::IsDeadlineExceeded(status)) generations_.NoteSilent(*node);
      slow |= absl::IsDeadlineExceeded(status);
      // The caller is given the most telling error. A root's failure explains more than a replica's
      // refusal to write, or than a call that merely ran into the deadline.
      const bool transient = Unreachable(status) || IsServerFull(status);
      if (last.ok() || ((transient || !retryable) && !deadline.passed())) {
        last = Annotate(status, node->address());
      }
      retryable |= transient;
      if (deadline.passed()) break;
    }
    if (slow) call_time = call_times.Next();
    if (!retryable && !ticket) return last;
    if (!retryable || !RemoteNode::PauseBeforeRetry(deadline)) break;
  }
  return absl::UnavailableError(fmt::format(
      "no root took the write, {}: {}",
      ticket ? "though it may have committed" : "and nothing was written", Message(last)));
}

void Failover::Close() {
  // A call that races with this one must not start look-ups that nothing would stop.
  std::call_once(look_ups_started_, [] {});
  pool_->Close([](RemoteNode& node) { node.connection()->Close(); });
}

}  // namespace qs::internal
