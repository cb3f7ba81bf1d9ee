#include "lib/rpc/failover.h"

#include <algorithm>
#include <utility>

namespace qs::internal {
namespace {

bool Unreachable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

Failover::Failover(Addresses addresses, bool several, ClientOptions options)
    : addresses_(std::move(addresses)),
      several_(several),
      options_(std::move(options)),
      progress_(std::make_shared<Progress>()) {}

absl::StatusOr<Failover::Nodes> Failover::Candidates() {
  std::vector<std::string> addresses = addresses_();
  MutexLock lock(mu_);
  if (closed_) return ClosedError();
  if (addresses != listed_) {
    for (const std::string& address : addresses) {
      if (std::ranges::count(nodes_, address, &RemoteNode::address) > 0) continue;
      QS_ASSIGN_OR_RETURN(auto connection,
                          Connection::Open(address, options_.security, options_.database));
      nodes_.push_back(
          std::make_shared<RemoteNode>(address, std::move(connection), progress_, several_));
    }
    std::erase_if(retired_, [](const auto& connection) { return connection.expired(); });
    for (auto it = nodes_.begin(); it != nodes_.end();) {
      const bool gone = std::ranges::count(addresses, (*it)->address()) == 0;
      if (gone) retired_.push_back((*it)->connection());
      it = gone ? nodes_.erase(it) : it + 1;
    }
    listed_ = std::move(addresses);
  }
  if (nodes_.empty()) return absl::UnavailableError("no server's address is known yet");
  return nodes_;
}

void Failover::Demote(const RemoteNode& node) {
  MutexLock lock(mu_);
  std::stable_partition(nodes_.begin(), nodes_.end(),
                        [&](const auto& other) { return other.get() != &node; });
}

bool Failover::MoveOn(const RemoteNode& node, const absl::Status& status) {
  if (!Unreachable(status)) return false;
  Demote(node);
  return true;
}

absl::StatusOr<std::shared_ptr<RemoteNode>> Failover::Pick(Deadline deadline) {
  return Read(deadline.remaining(),
              [this](const std::shared_ptr<RemoteNode>& node,
                     absl::Duration timeout) -> absl::StatusOr<std::shared_ptr<RemoteNode>> {
                if (!several_) return node;
                QS_RETURN_IF_ERROR(
                    node->Call(&RemoteNode::Stub::WaitFor, v1::WaitForRequest(), timeout).status());
                return node;
              });
}

absl::StatusOr<Index> Failover::Write(size_t bytes, Send send) {
  constexpr absl::Duration kFirstPatience = absl::Seconds(2);
  constexpr int64_t kSlowestBytesPerSecond = int64_t{1} << 20;
  const Deadline deadline = Deadline::After(options_.timeout);
  std::optional<v1::Ticket> ticket;  // Once a call with it may have committed.
  absl::Status last;
  for (absl::Duration patience = kFirstPatience;;) {
    QS_ASSIGN_OR_RETURN(const Nodes nodes, Candidates());
    if (!several_) return send(*nodes.front(), v1::Ticket(), deadline);
    bool hopeful = false;
    bool slow = false;
    for (const std::shared_ptr<RemoteNode>& node : nodes) {
      // Asking first also finds a dead server or a replica without putting the batch in doubt.
      const absl::StatusOr<v1::Ticket> offered =
          node->Call(&RemoteNode::Stub::GetTicket, v1::TicketRequest(),
                     std::min(patience, deadline.remaining()), RemoteNode::kAnyIndex);
      absl::Status status = offered.status();
      if (offered.ok()) {
        if (!ticket && offered->nonce() == 0) return send(*node, *offered, deadline);  // Sole root.
        if (!ticket) ticket = *offered;
        const absl::Duration time = patience + absl::Seconds(bytes) / kSlowestBytesPerSecond;
        absl::StatusOr<Index> index =
            send(*node, *ticket, std::min(deadline, Deadline::After(time)));
        status = index.status();
        if (!Unreachable(status) && !absl::IsFailedPrecondition(status)) return index;
      }
      if (absl::IsCancelled(status)) return status;
      Demote(*node);
      slow |= absl::IsDeadlineExceeded(status);
      // A replica's refusal says less than a root's failure, and so does the end of the time.
      if (last.ok() || ((Unreachable(status) || !hopeful) && !deadline.passed())) {
        last = Annotate(status, node->address());
      }
      hopeful |= Unreachable(status);
      if (deadline.passed()) break;
    }
    if (slow) patience *= 2;
    if (!hopeful && !ticket) return last;
    if (!hopeful || !RemoteNode::PauseBeforeRetry(deadline)) break;
  }
  return absl::UnavailableError(fmt::format(
      "no root took the write, {}: {}",
      ticket ? "though it may have committed" : "and nothing was written", Message(last)));
}

void Failover::Close() {
  MutexLock lock(mu_);
  closed_ = true;
  for (const std::shared_ptr<RemoteNode>& node : nodes_) node->connection()->Close();
  for (const std::weak_ptr<Connection>& retired : retired_) {
    if (const std::shared_ptr<Connection> connection = retired.lock()) connection->Close();
  }
}

}  // namespace qs::internal
