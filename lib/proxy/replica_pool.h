// The replicas that a proxy fetches from: which to ask, when to ask another, and when to give up.
#pragma once

#include <cstdint>
#include <functional>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/executor.h"
#include "lib/base/mutex.h"
#include "lib/node/value_source.h"
#include "lib/replication/link.h"
#include "qs/stats.h"

namespace qs::internal {

// One version of one key, in the history that `epoch` names.
struct FetchItem {
  Wanted wanted;
  uint64_t epoch = 0;
};

// Thread-safe.
class ReplicaPool {
 public:
  // One arrival for each item, in order.
  using OnDone = std::function<void(std::vector<Arrival>)>;

  // `database_id` gives 0 while the proxy belongs to none.
  ReplicaPool(std::vector<Peer> peers, std::function<uint64_t()> database_id);
  ~ReplicaPool();

  // Calls `done` once, by the deadline and never before returning, unless the pool stops first.
  // `done` must not block.
  void Fetch(uint64_t database_id, std::vector<FetchItem> items, Deadline deadline, OnDone done);

  // Asks every replica for its index, which is also how one that was set aside comes back. `done`
  // is destroyed once all have answered.
  void Probe(const std::shared_ptr<void>& done = nullptr);
  // The highest that any replica has reported.
  Index newest_index() const;

  void Report(NodeStats& stats) const;
  void Stop();

 private:
  struct Replica {
    ReplicaHealth health;
    std::unique_ptr<Link> link;
    int outstanding = 0;
    int strikes = 0;  // Failures in a row.
    Deadline aside_until = Deadline::Now();
    bool probing = false;
  };
  struct Call;
  using CallPointer = std::shared_ptr<Call>;

  // The best replica that the call has not tried in this round, if any.
  std::optional<size_t> Choose(const Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool Launch(const CallPointer& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void OnReply(const CallPointer& call, size_t replica, const std::vector<size_t>& asked,
               absl::StatusOr<v1::FetchReply> reply);
  void OnTimer(const CallPointer& call);
  // Tries elsewhere or later. False if the call is at its end.
  bool Continue(const CallPointer& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Finish(Call& call) ABSL_LOCKS_EXCLUDED(mu_);
  void Arm(const CallPointer& call, absl::Duration delay) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Strike(Replica& replica, const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::function<uint64_t()> database_id_;
  Gate gate_;
  mutable Mutex mu_;
  std::vector<Replica> replicas_ ABSL_GUARDED_BY(mu_);
  size_t turn_ ABSL_GUARDED_BY(mu_);
  uint64_t retries_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t hedges_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace qs::internal
