#include "lib/rpc/client/failover.h"

#include <algorithm>
#include <utility>

#include "lib/util/status.h"

namespace qs::internal {
namespace {

bool Unreachable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

Failover::Failover(std::unique_ptr<AddressBook> book, ClientOptions options)
    : book_(std::move(book)),
      several_(book_->has_names() || book_->listings().size() > 1),
      options_(std::move(options)),
      progress_(std::make_shared<Progress>()) {}

absl::StatusOr<std::shared_ptr<Failover>> Failover::Open(const ClientOptions& options) {
  QS_RETURN_IF_ERROR(EnterProcess());
  std::vector<std::string> addresses = options.addresses;
  if (!options.address.empty() || addresses.empty()) {
    addresses.insert(addresses.begin(), options.address);
  }
  QS_ASSIGN_OR_RETURN(auto book, AddressBook::Open(addresses, options.discovery));
  // Bad addresses and credentials are refused now, not when a name has been looked up.
  std::erase_if(addresses, [](const std::string& address) { return !IsDnsName(address); });
  for (const Listing& listing : book->listings()) addresses.push_back(listing.endpoint.address);
  if (addresses.empty()) addresses = {"localhost:1"};  // Is never connected to.
  for (const std::string& address : addresses) {
    QS_RETURN_IF_ERROR(Connection::Open(address, options.security, options.database).status());
  }
  book->Start({});
  return std::make_shared<Failover>(std::move(book), options);
}

absl::StatusOr<Failover::Nodes> Failover::Candidates(Deadline deadline) {
  QS_RETURN_IF_ERROR(CheckProcess());
  book_->AwaitFirstAnswer(deadline);
  std::vector<Listing> listings = book_->listings();
  MutexLock lock(mu_);
  if (closed_) return ClosedError();
  if (listings != listed_ || nodes_.empty()) {
    std::erase_if(retired_, [](const auto& connection) { return connection.expired(); });
    for (auto it = nodes_.begin(); it != nodes_.end();) {
      const bool gone = std::ranges::none_of(listings, [&](const Listing& listing) {
        return listing.endpoint.address == (*it)->address();
      });
      if (gone) retired_.push_back((*it)->connection());
      it = gone ? nodes_.erase(it) : it + 1;
    }
    absl::Status refusal;
    for (const Listing& listing : listings) {
      const std::string& address = listing.endpoint.address;
      if (std::ranges::count(nodes_, address, &RemoteNode::address) > 0) continue;
      auto connection = Connection::Open(address, SecurityFor(listing.endpoint, options_.security),
                                         options_.database);
      refusal.Update(connection.status());
      if (!connection.ok()) continue;
      nodes_.push_back(
          std::make_shared<RemoteNode>(address, *std::move(connection), progress_, several_));
    }
    listed_ = std::move(listings);
    if (nodes_.empty()) return refusal.ok() ? absl::UnavailableError(book_->trouble()) : refusal;
  }
  if (nodes_.front()->TakeStreamFault())
    std::rotate(nodes_.begin(), nodes_.begin() + 1, nodes_.end());
  return nodes_;
}

void Failover::Demote(RemoteNode& node) {
  node.TakeStreamFault();
  MutexLock lock(mu_);
  std::stable_partition(nodes_.begin(), nodes_.end(),
                        [&](const auto& other) { return other.get() != &node; });
}

Failover::Nodes Failover::LatestFirst(Nodes nodes) {
  // Under one lock, so that no concurrent read finds the news taken and the order unchanged.
  MutexLock lock(mu_);
  const Nodes replaced = generations_.TakeReplaced(nodes_);
  if (!replaced.empty()) {
    std::stable_partition(nodes_.begin(), nodes_.end(), [&](const auto& node) {
      return std::ranges::count(replaced, node) == 0;
    });
  }
  if (!nodes_.empty()) nodes = nodes_;
  return nodes;
}

void Failover::BeforeRead(Deadline deadline, std::function<void(absl::StatusOr<Nodes>)> then) {
  book_->AfterFirstAnswer(deadline, [this, deadline, then = std::move(then)] {
    absl::StatusOr<Nodes> nodes = Candidates();
    if (!nodes.ok() || !several_) return then(std::move(nodes));
    generations_.AfterFirst(*nodes, deadline,
                            [this, then, nodes = *nodes] { then(LatestFirst(nodes)); });
  });
}

// An equal part of the time would, among many servers, be too short for any of them to answer.
Failover::Route::Route(Nodes nodes, Deadline deadline)
    : nodes_(std::move(nodes)),
      deadline_(deadline),
      least_share_(std::min(absl::Seconds(1), deadline.remaining() / 2)) {}

absl::Duration Failover::Route::share() const {
  const absl::Duration left = deadline_.remaining();
  return std::min(left, std::max(left / static_cast<int64_t>(nodes_.size() - next_), least_share_));
}

bool Failover::MoveOn(Route& route, const absl::Status& status) {
  if (!IsServerFault(status)) return false;
  Demote(*route.node());
  // The servers that no time is left for keep their places.
  const bool out_of_time = absl::IsDeadlineExceeded(status) && route.deadline_.passed();
  if (out_of_time || route.next_ + 1 == route.nodes_.size()) return false;
  ++route.next_;
  return true;
}

absl::Status Failover::Probe(RemoteNode& node, absl::Duration timeout) {
  return node.Call(&RemoteNode::Stub::WaitFor, v1::WaitForRequest(), timeout).status();
}

absl::StatusOr<Index> Failover::Write(size_t bytes, Send send) {
  constexpr absl::Duration kFirstPatience = absl::Seconds(2);
  constexpr int64_t kSlowestBytesPerSecond = int64_t{1} << 20;
  const Deadline deadline = Deadline::After(options_.timeout);
  std::optional<v1::Ticket> ticket;  // Once a call with it may have committed.
  absl::Status last;
  for (absl::Duration retry = kFirstPatience;;) {
    QS_ASSIGN_OR_RETURN(const Nodes nodes, Candidates(deadline));
    if (!several_) return send(*nodes.front(), v1::Ticket(), deadline);
    bool hopeful = false;
    bool slow = false;
    for (const std::shared_ptr<RemoteNode>& node : nodes) {
      // Asking first also finds a dead server or a replica without putting the batch in doubt.
      const absl::StatusOr<v1::Ticket> offered =
          node->Call(&RemoteNode::Stub::GetTicket, v1::TicketRequest(),
                     std::min(retry, deadline.remaining()), RemoteNode::kAnyIndex);
      absl::Status status = offered.status();
      if (status.ok()) {
        status = generations_.CheckLeads(*node, nodes, progress_->get().generation, deadline);
      }
      if (status.ok()) {
        const bool resent = ticket.has_value();
        const bool sole_root = !resent && offered->nonce() == 0;
        const absl::Duration time = retry + absl::Seconds(bytes) / kSlowestBytesPerSecond;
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
      // A replica's refusal says less than a root's failure, and so does the end of the time.
      const bool may_pass = Unreachable(status) || IsServerFull(status);
      if (last.ok() || ((may_pass || !hopeful) && !deadline.passed())) {
        last = Annotate(status, node->address());
      }
      hopeful |= may_pass;
      if (deadline.passed()) break;
    }
    if (slow) retry *= 2;
    if (!hopeful && !ticket) return last;
    if (!hopeful || !RemoteNode::PauseBeforeRetry(deadline)) break;
  }
  return absl::UnavailableError(fmt::format(
      "no root took the write, {}: {}",
      ticket ? "though it may have committed" : "and nothing was written", Message(last)));
}

void Failover::Close() {
  closed_ = true;  // First, for the calls that were waiting for a look-up.
  book_->Stop();
  MutexLock lock(mu_);
  for (const std::shared_ptr<RemoteNode>& node : nodes_) node->connection()->Close();
  for (const std::weak_ptr<Connection>& retired : retired_) {
    if (const std::shared_ptr<Connection> connection = retired.lock()) connection->Close();
  }
}

}  // namespace qs::internal
