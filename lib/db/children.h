// The followers that a node sends its log to, and their latest reports of the tree below them.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/mutex.h"
#include "lib/util/runtime.h"
#include "qs/stats.h"

namespace qs::internal {

// Thread-safe. It must outlive the results of Admit.
class Children {
 public:
  static constexpr absl::Duration kLostAfter = absl::Seconds(5);
  static constexpr absl::Duration kListedFor = absl::Minutes(10);

  explicit Children(const Runtime& clock) : clock_(clock) {}

  // The child counts for as long as the result lives. Refused if it would be a replica beyond
  // `max_replicas`, unless that is 0.
  absl::StatusOr<std::shared_ptr<void>> Admit(uint64_t id, bool replica, uint32_t max_replicas);
  // `subtree` starts with the node that reports. It is ignored unless that node is a child.
  void NoteReport(std::vector<TreeNode> subtree);
  // The names of the children that have become lost since the last call.
  std::vector<std::string> TakeLost();

  uint64_t count() const;
  uint32_t replicas() const;
  // Adds the reported nodes below `tree[0]`, each once and after its parent.
  void AppendTo(std::vector<TreeNode>& tree) const;

 private:
  struct Child {
    uint64_t id = 0;
    bool replica = false;
  };
  // Kept after the child's stream ends, so that the child can be listed as lost.
  struct Report {
    std::vector<TreeNode> subtree;
    absl::Duration received;  // By uptime.
    bool taken = false;       // TakeLost has returned it.
  };

  uint32_t ReplicasBut(uint64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool IsFed(uint64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Runtime& clock_;
  mutable Mutex mu_;
  std::map<uint64_t, Report> reports_ ABSL_GUARDED_BY(mu_);  // By the child's id.
  std::list<Child> children_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
