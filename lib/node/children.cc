#include "lib/node/children.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "lib/base/status.h"

namespace qs::internal {

// A follower that has reconnected may still have its old stream here.
uint32_t Children::ReplicasBut(uint64_t id) const {
  return std::ranges::count_if(
      children_, [id](const Child& child) { return child.replica && (id == 0 || child.id != id); });
}

absl::StatusOr<std::shared_ptr<void>> Children::Admit(uint64_t id, bool replica,
                                                      uint32_t max_replicas) {
  MutexLock lock(mu_);
  if (replica && max_replicas != 0 && ReplicasBut(id) >= max_replicas) {
    return absl::UnavailableError(
        fmt::format("the upstream feeds {} replicas already", max_replicas));
  }
  const auto place = children_.insert(children_.end(), {id, replica});
  return std::shared_ptr<void>(this, [this, place](void*) {
    MutexLock lock(mu_);
    children_.erase(place);
  });
}

void Children::NoteReport(std::vector<TreeNode> subtree) {
  if (subtree.empty()) return;
  MutexLock lock(mu_);
  const auto newest = std::find_if(children_.rbegin(), children_.rend(),
                                   [&](const Child& child) { return child.id == subtree[0].id; });
  if (newest != children_.rend()) newest->subtree.swap(subtree);
}

uint64_t Children::count() const {
  MutexLock lock(mu_);
  return children_.size();
}

uint32_t Children::replicas() const {
  MutexLock lock(mu_);
  return ReplicasBut(0);
}

void Children::AppendTo(std::vector<TreeNode>& tree) const {
  constexpr size_t kMaxNodes = 100'000;
  // A node that has just moved may be in two reports.
  std::unordered_set<uint64_t> listed = {tree[0].id};
  MutexLock lock(mu_);
  for (const Child& child : children_) {
    for (TreeNode node : child.subtree) {
      if (node.id == child.id) node.parent = tree[0].id;
      if (tree.size() < kMaxNodes && listed.contains(node.parent) &&
          listed.insert(node.id).second) {
        tree.push_back(std::move(node));
      }
    }
  }
}

}  // namespace qs::internal
