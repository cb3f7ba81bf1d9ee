#include "lib/db/children.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "lib/util/status.h"

namespace qs::internal {

// A follower that reconnects may still have its old stream here, which must not count against it.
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

bool Children::IsFed(uint64_t id) const {
  return std::ranges::count(children_, id, &Child::id) > 0;
}

void Children::NoteReport(std::vector<TreeNode> subtree) {
  if (subtree.empty()) return;
  const TreeNode child = subtree[0];
  MutexLock lock(mu_);
  if (!IsFed(child.id)) return;
  if (!reports_.contains(child.id)) {
    // A node that restarts comes back with another id, so its report under the old one is dropped.
    for (const auto& [id, report] : reports_) {
      const TreeNode& earlier = report.subtree[0];
      if (earlier.name != child.name || earlier.role != child.role || IsFed(id)) continue;
      reports_.erase(uint64_t{id});
      break;
    }
  }
  reports_[child.id] = {std::move(subtree), clock_.Uptime()};
}

std::vector<std::string> Children::TakeLost() {
  const absl::Duration now = clock_.Uptime();
  std::vector<std::string> names;
  MutexLock lock(mu_);
  for (auto& [id, report] : reports_) {
    if (now - report.received > kLostAfter && !std::exchange(report.taken, true)) {
      names.push_back(report.subtree[0].name);
    }
  }
  std::erase_if(reports_,
                [now](const auto& report) { return now - report.second.received > kListedFor; });
  return names;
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
  const absl::Duration now = clock_.Uptime();
  const Index root_index = tree[0].index + tree[0].lag_entries;
  std::vector<TreeNode> reported;
  {
    MutexLock lock(mu_);
    for (const auto& [id, report] : reports_) {
      const absl::Duration silence = now - report.received;
      for (TreeNode node : report.subtree) {
        if (node.id == id) node.parent = tree[0].id;
        node.lag_entries = root_index - std::min(root_index, node.index);
        node.age += silence;
        node.lost |= silence > kLostAfter;
        reported.push_back(std::move(node));
      }
    }
  }
  // A node that has moved is in two reports, and is lost only in the old one.
  std::stable_partition(reported.begin(), reported.end(),
                        [](const TreeNode& node) { return !node.lost; });
  std::unordered_set<uint64_t> listed = {tree[0].id};
  for (TreeNode& node : reported) {
    if (tree.size() < kMaxNodes && listed.contains(node.parent) && listed.insert(node.id).second) {
      tree.push_back(std::move(node));
    }
  }
}

}  // namespace qs::internal
