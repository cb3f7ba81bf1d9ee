// A node's place in the replication tree: its upstream and its children.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lib/db/children.h"
#include "lib/db/node_context.h"
#include "lib/util/mutex.h"
#include "lib/util/status.h"

namespace qs::internal {

struct UpstreamStatus {
  std::string address = {};  // Of the parent, while the node follows one.
  std::string error = {};
  std::vector<uint64_t> ancestors = {};           // Node ids, the root's first.
  absl::StatusCode code = absl::StatusCode::kOk;  // Of the last failure.
};

// Thread-safe.
class Topology {
 public:
  explicit Topology(const NodeContext& node) : node_(node), children_(node.runtime()) {}

  UpstreamStatus upstream() const {
    MutexLock lock(mu_);
    return upstream_;
  }
  void set_upstream(UpstreamStatus upstream) {
    MutexLock lock(mu_);
    upstream_ = std::move(upstream);
  }
  // The ids of the ancestors, then of this node.
  std::vector<uint64_t> path() const {
    std::vector<uint64_t> path = upstream().ancestors;
    path.push_back(node_.id());
    return path;
  }
  // " (why the node gets no writes)", to end an error message with, or nothing.
  std::string ErrorSuffix() const {
    const bool deposed = node_.role() == Role::kRoot && node_.deposed_by() != 0;
    const std::string error = deposed ? Message(node_.CheckLeads()) : upstream().error;
    return error.empty() ? "" : " (" + error + ")";
  }

  Children& children() { return children_; }

 private:
  const NodeContext& node_;
  mutable Mutex mu_;  // No other lock is taken inside it.
  UpstreamStatus upstream_ ABSL_GUARDED_BY(mu_);
  Children children_;
};

}  // namespace qs::internal
