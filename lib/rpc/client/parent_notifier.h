// Tells a newly promoted root's former parent, which is deposed by that if it is a root.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <utility>

#include "lib/db/core.h"
#include "lib/replication/last_parent.h"
#include "lib/util/backoff.h"
#include "lib/util/tasks.h"
#include "qs/security.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

// Thread-safe.
class ParentNotifier final : public Component {
 public:
  // Without `database`, the parent is taken to serve it under the same name as this node does.
  ParentNotifier(Core& core, Security security, std::optional<std::string> database)
      : core_(core),
        security_(std::move(security)),
        database_(std::move(database)),
        job_(core.runtime(), kFirstPause, [this] { Notify(); }) {}

  // Called when a server starts to serve the node. The server's credentials and name for the
  // database are used towards the parent only if the node was given none of its own.
  void Begin(Security served, const std::string& database);
  // Makes a first attempt, if a parent is still to be told, and leaves the rest to the background.
  void NotifyNow();
  // Passes a child's news on to this replica's parent. Returns the generation that has deposed the
  // root above, or 0 if none is known to have.
  uint64_t Relay(const v1::Generation& news);
  void Stop() override { job_.Stop(); }

 private:
  static constexpr absl::Duration kFirstPause = absl::Milliseconds(250);

  std::optional<Endpoint> Parent() const;
  // Returns whether another attempt will be due.
  bool Notify();
  absl::StatusOr<v1::Generation> Tell(const Endpoint& parent, const v1::Generation& news,
                                      absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Core& core_;
  Mutex mu_;  // Held through an attempt.
  Security security_ ABSL_GUARDED_BY(mu_);
  std::optional<std::string> database_ ABSL_GUARDED_BY(mu_);
  Backoff backoff_ ABSL_GUARDED_BY(mu_){kFirstPause, absl::Seconds(4)};
  Deadline next_attempt_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  std::optional<Deadline> give_up_at_ ABSL_GUARDED_BY(mu_);
  bool finished_ ABSL_GUARDED_BY(mu_) = false;
  absl::StatusCode warned_of_ ABSL_GUARDED_BY(mu_) = absl::StatusCode::kOk;
  std::atomic<bool> relaying_ = false;
  PeriodicTask job_;
};

}  // namespace qs::internal
