// The followers that a node is feeding, and what they last said of the tree below them.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "qs/stats.h"

namespace qs::internal {

// Thread-safe, and must outlive the places that it gives.
class Children {
 public:
  // The child counts for as long as the result lives. Refused if it would be a replica beyond
  // `max_replicas`, unless that is 0.
  absl::StatusOr<std::shared_ptr<void>> Admit(uint64_t id, bool replica, uint32_t max_replicas);
  // `subtree` starts with a child. Ignored if that is not one.
  void NoteReport(std::vector<TreeNode> subtree);

  uint64_t count() const;
  uint32_t replicas() const;
  // Adds the reported nodes below `tree[0]`, each once and after its parent.
  void AppendTo(std::vector<TreeNode>& tree) const;

 private:
  struct Child {
    uint64_t id = 0;
    bool replica = false;
    std::vector<TreeNode> subtree = {};
  };

  uint32_t ReplicasBut(uint64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  mutable Mutex mu_;
  std::list<Child> children_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
