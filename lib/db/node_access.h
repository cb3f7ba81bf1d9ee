// The library's way into its own public classes.
#pragma once

#include <memory>
#include <utility>

#include "qs/node.h"

namespace qs::internal {

struct NodeAccess {
  static const std::shared_ptr<Core>& CoreOf(const Node& node) { return node.core_; }
  static const std::shared_ptr<MemoryPool>& PoolOf(const MemoryBudget& budget) {
    return budget.pool_;
  }

  template <typename Role>
  static std::unique_ptr<Role> Wrap(std::shared_ptr<Core> core) {
    return std::unique_ptr<Role>(new Role(std::move(core)));
  }
};

}  // namespace qs::internal
