// Between TreeNode and its message.
#pragma once

#include <vector>

#include "lib/replication/age_field.h"
#include "qs/stats.h"
#include "qs/v1/tree.pb.h"

namespace qs::internal {

using TreeMessage = google::protobuf::RepeatedPtrField<v1::TreeNode>;

inline void ToMessage(const std::vector<TreeNode>& tree, TreeMessage& message) {
  for (const TreeNode& node : tree) {
    v1::TreeNode& added = *message.Add();
    added.set_id(node.id);
    added.set_parent(node.parent);
    added.set_name(node.name);
    added.set_role(static_cast<uint32_t>(node.role));
    added.set_index(node.index);
    added.set_lag_entries(node.lag_entries);
    SetAge(added, node.age);
    added.set_round_trip_micros(absl::ToInt64Microseconds(node.round_trip));
    added.set_lost(node.lost);
  }
}

inline std::vector<TreeNode> FromMessage(const TreeMessage& message) {
  constexpr size_t kMaxNameBytes = 255;
  std::vector<TreeNode> tree;
  for (const v1::TreeNode& node : message) {
    tree.push_back({node.id(), node.parent(), node.name().substr(0, kMaxNameBytes),
                    static_cast<Role>(node.role()), node.index(), node.lag_entries(), AgeOf(node),
                    absl::Microseconds(node.round_trip_micros()), node.lost()});
  }
  return tree;
}

}  // namespace qs::internal
