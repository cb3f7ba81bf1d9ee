// Keeps a client with several servers away from a root that another has replaced.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/rpc/client/remote_node.h"
#include "lib/util/latch.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

// A survey asks every server for its generation, all at once. Thread-safe.
class GenerationSurvey {
 public:
  using Nodes = std::vector<std::shared_ptr<RemoteNode>>;

  // FailedPrecondition if `root`, which has just answered, is of a generation below `seen` or one
  // of `nodes`, or clashes with one of them. Asks them all, unless it has a moment ago.
  absl::Status CheckLeads(const RemoteNode& root, const Nodes& nodes, uint64_t seen,
                          Deadline deadline);
  // The node is not waited for again until it has answered.
  void NoteSilent(const RemoteNode& node);

  // Waits for the client's first survey, which deposes nobody, or for half of the time that is
  // left.
  void BeforeRead(const Nodes& nodes, Deadline deadline);
  // The same without blocking. `then` must not block either.
  void BeforeRead(const Nodes& nodes, Deadline deadline, Task then);
  // Those of `nodes` that are of a replaced generation; none if no answer has changed since the
  // last call.
  Nodes TakeReplaced(const Nodes& nodes);

 private:
  struct Answer {
    v1::Generation generation;  // Empty if the last call failed.
    bool pending = false;
    bool silent = false;  // It was too slow last time, so it is not waited for.
  };
  // Shared with calls that may outlast the client.
  struct State {
    Mutex mu;
    CondVar answered;
    std::map<std::string, Answer> answers ABSL_GUARDED_BY(mu);  // By address.
    Deadline valid_until ABSL_GUARDED_BY(mu) = Deadline::Now();
    std::atomic<bool> first_begun = false;
    Latch first_ended;
    std::atomic<bool> changed = false;  // Some node has shown a new generation since TakeReplaced.
  };

  // Returns whether a read must wait for the first survey, which it starts if need be.
  bool StartFirst(const Nodes& nodes);
  void Ask(const Nodes& nodes);
  void AskAndWait(const Nodes& nodes, Deadline deadline);
  void DeposeReplaced(const Nodes& nodes, Deadline deadline);
  // The latest generation that `theirs` shows and that could follow `ours`, or 0.
  static uint64_t Successor(const v1::Generation& ours, const v1::Generation& theirs);
  // The same among all the answers.
  uint64_t Latest(const v1::Generation& ours) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mu);
  absl::Status CheckLatest(const RemoteNode& root, uint64_t seen) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mu);

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace qs::internal
