// Which history a database's indexes belong to.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "qs/types.h"

namespace qs::internal {

// A run of entries written by one root between opening and closing. Its id is random, so two
// nodes with the same epoch at an index have the same entries up to it.
struct Epoch {
  uint64_t id = 0;
  Index first = 0;
  uint64_t generation = 0;

  bool operator==(const Epoch&) const = default;
};

// A follower's lineage may list epochs that start beyond its own index.
struct Lineage {
  uint64_t database = 0;  // Random. 0 on a follower that has never reached a parent.
  std::vector<Epoch> epochs;

  static absl::StatusOr<Lineage> Decode(std::string_view encoded);
  std::string Encode() const;

  uint64_t generation() const;
  // Differs between two promotes that chose the same generation number.
  uint64_t generation_id() const;
  // At index 0, the database id.
  uint64_t EpochAt(Index index) const;
  Cursor CursorAt(Index index) const { return {generation(), index, EpochAt(index)}; }

  // This history up to `index`, continued by a new epoch.
  Lineage Branch(Index index, uint64_t generation) const;
  // The last index, up to `limit`, at which the two histories are the same.
  Index CommonIndex(const Lineage& other, Index limit) const;
  // Whether this history passes through a cursor that is not ahead of the node.
  bool Contains(const Cursor& cursor) const;

  bool operator==(const Lineage&) const = default;
};

// One node's history and how much of it the node has.
struct LogPosition {
  const Lineage& lineage;
  Index index;
};

// What to say where two histories have one generation's number, but not its id.
std::string DescribeClash(uint64_t generation);

enum class SyncAction : uint8_t { kFollow, kResync };

// How a follower can come to agree with a parent, or FailedPrecondition with the reason why it
// must not try.
absl::StatusOr<SyncAction> CompareHistories(const LogPosition& follower, const LogPosition& parent,
                                            bool parent_is_root);

}  // namespace qs::internal
