// How a node comes to lead, is deposed, and rejoins as a follower.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"

namespace qs::internal {

class Core;
class Database;
class Directory;
class NodeContext;

// Refuses a proxy, a root on etcd, and a node that is damaged or has never caught up.
absl::Status CheckPromotable(Core& core);
// Makes the node the sole root of a new generation. It must not be applying a frame meanwhile.
absl::Status PromoteCore(Core& core, uint64_t min_generation);

// Deposes a root of an earlier generation of that database; `teller` is for the log. No commit of
// a sole root follows, even if the disk fails to record it.
absl::Status NoteGeneration(Core& core, uint64_t database, uint64_t generation,
                            std::string_view teller);

// Bars the directory from being opened as a sole root, and returns its name among the roots.
absl::StatusOr<uint64_t> BindToEtcd(Core& core);

// LocalDb calls these two under its commit lock. The first saves the writes that a resync from
// `old` to `next` would lose, and returns whether it has. The second ends the deposal once the node
// has reached the generation that deposed it.
absl::StatusOr<bool> SetAsideBefore(const NodeContext& node, const Database& next, Database& old);
void NoteRejoined(NodeContext& node, Directory& directory, uint64_t generation);

}  // namespace qs::internal
