// Which of a Client's servers a call goes to, and where it goes next.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lib/discovery/address_book.h"
#include "lib/rpc/remote_node.h"
#include "qs/client.h"

namespace qs::internal {

// Stays with one server until it fails. Thread-safe.
class Failover {
 public:
  using Nodes = std::vector<std::shared_ptr<RemoteNode>>;

  using Send = absl::FunctionRef<absl::StatusOr<Index>(RemoteNode&, const v1::Ticket&, Deadline)>;

  // Checks the addresses and does not wait for the network.
  static absl::StatusOr<std::shared_ptr<Failover>> Open(const ClientOptions& options);
  Failover(std::unique_ptr<AddressBook> book, ClientOptions options);

  // In the order in which to try them; never empty. Waits only for names' first look-up.
  absl::StatusOr<Nodes> Candidates(Deadline deadline = Deadline::Now());
  // Whether another server may do better. If so, this one goes to the back of the line.
  bool MoveOn(const RemoteNode& node, const absl::Status& status);
  // Each of the servers that are left gets an equal part of the time, in case it is frozen.
  static absl::Duration Share(Deadline deadline, size_t servers_left) {
    return deadline.remaining() / static_cast<int64_t>(servers_left);
  }

  // Returns the first answer of `attempt(node, timeout)`, trying each server once.
  template <typename Attempt>
  auto Read(absl::Duration timeout, Attempt attempt)
      -> decltype(attempt(std::declval<const std::shared_ptr<RemoteNode>&>(), timeout)) {
    const Deadline deadline = Deadline::After(timeout);
    QS_ASSIGN_OR_RETURN(const Nodes nodes, Candidates(deadline));
    if (!several_) return attempt(nodes.front(), timeout);
    for (size_t i = 0;; ++i) {
      auto result = attempt(nodes[i], Share(deadline, nodes.size() - i));
      if (!MoveOn(*nodes[i], result.status()) || i + 1 == nodes.size()) return result;
    }
  }

  // A server that has all that the client has seen, for a stream.
  absl::StatusOr<std::shared_ptr<RemoteNode>> Pick(Deadline deadline);

  // Sends a write of about `bytes` until a root has decided it.
  absl::StatusOr<Index> Write(size_t bytes, Send send);

  Index index() const { return progress_->get().index; }
  void Close();
  bool closed() const { return closed_; }

 private:
  void Demote(const RemoteNode& node);

  const std::unique_ptr<AddressBook> book_;
  // Otherwise there is only ever one server, and calls take no precautions for a change.
  const bool several_;
  const ClientOptions options_;
  const std::shared_ptr<Progress> progress_;
  std::atomic<bool> closed_ = false;

  Mutex mu_;
  std::vector<Listing> listed_ ABSL_GUARDED_BY(mu_);
  Nodes nodes_ ABSL_GUARDED_BY(mu_);
  // No longer listed, but their calls in progress must end when the client closes.
  std::vector<std::weak_ptr<Connection>> retired_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
