// Keeps a client with several servers from writing to a root that another has replaced.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/rpc/remote_node.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

// Thread-safe.
class GenerationSurvey {
 public:
  using Nodes = std::vector<std::shared_ptr<RemoteNode>>;

  // FailedPrecondition if `root`, which has just answered, is of a generation below `seen` or one
  // of `nodes`, or clashes with one of them. Asks them all, unless it has a moment ago.
  absl::Status CheckLeads(const RemoteNode& root, const Nodes& nodes, uint64_t seen,
                          Deadline deadline);
  // The node is not waited for again until it has answered.
  void NoteSilent(const RemoteNode& node);

 private:
  struct Answer {
    v1::Generation generation;  // Empty if the last call failed.
    bool pending = false;
    bool silent = false;
  };
  // Shared with calls that may outlast the client.
  struct State {
    Mutex mu;
    CondVar answered;
    std::map<std::string, Answer> answers ABSL_GUARDED_BY(mu);  // By address.
    Deadline valid_until ABSL_GUARDED_BY(mu) = Deadline::Now();
  };

  void AskAll(const Nodes& nodes, Deadline deadline);
  void DeposeReplaced(const Nodes& nodes, Deadline deadline);
  // The latest generation of `database` that any node knows of; with 0, of any database.
  v1::Generation Latest(uint64_t database) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mu);
  absl::Status Judge(const RemoteNode& root, uint64_t seen) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mu);

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace qs::internal
