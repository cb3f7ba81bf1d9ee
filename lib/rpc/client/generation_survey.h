// Keeps a client with several servers away from a root that another has replaced.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/rpc/client/remote_node.h"
#include "lib/util/tasks.h"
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

  // Before a read. Unless there has been a survey, these wait a moment for one, which deposes
  // nobody. `then` must not block.
  void AwaitFirst(const Nodes& nodes, Deadline deadline);
  void AfterFirst(const Nodes& nodes, Deadline deadline, Task then);
  // Those of `nodes` that are of a replaced generation; none if no answer has changed since the
  // last call.
  Nodes TakeReplaced(const Nodes& nodes);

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
    std::vector<Task> first_readers ABSL_GUARDED_BY(mu);
    std::atomic<bool> first_begun = false;
    std::atomic<bool> first_ended = false;
    std::atomic<bool> changed = false;

    void EndFirst();
  };

  void Ask(const Nodes& nodes);
  void AskAll(const Nodes& nodes, Deadline deadline);
  void DeposeReplaced(const Nodes& nodes, Deadline deadline);
  // The latest generation that `theirs` shows and that could follow `ours`, or 0.
  static uint64_t Successor(const v1::Generation& ours, const v1::Generation& theirs);
  // The same among all the answers.
  uint64_t Latest(const v1::Generation& ours) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mu);
  absl::Status CompareHistories(const RemoteNode& root, uint64_t seen) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mu);

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace qs::internal
