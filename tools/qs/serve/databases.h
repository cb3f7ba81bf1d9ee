// The databases that a process serves, as its front ends see them.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "qs/node.h"
#include "util/status.h"

namespace qs::program {

using Nodes = std::map<std::string, Node*>;

// A deposed root refuses reads, here as over gRPC. Only Stats tells that it has been deposed, and
// that costs more than a read. But a deposed root's age is unknown, so other nodes skip the call.
inline bool MayBeDeposed(const Position& position) {
  return position.role == Role::kRoot && position.age == absl::InfiniteDuration();
}

inline absl::Status CheckNotDeposed(Node& node) {
  if (!MayBeDeposed(node.position())) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const NodeStats stats, node.Stats());
  if (stats.deposed_by == 0) return absl::OkStatus();
  return absl::UnavailableError(
      fmt::format("this root was deposed by generation {}; use the new root", stats.deposed_by));
}

}  // namespace qs::program
