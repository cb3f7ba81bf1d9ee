// The snapshots that a server holds for its callers, by the numbers that they use for them.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "lib/db/core.h"
#include "lib/db/stored.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// Thread-safe.
class SnapshotTable {
 public:
  // With the node in it, a caller admitted to one database cannot read another's snapshot.
  using Name = std::pair<const Core*, uint64_t>;

  void Add(const Name& name, std::shared_ptr<SnapshotSource> snapshot);
  // Null for number 0.
  absl::StatusOr<std::shared_ptr<SnapshotSource>> Find(const Name& name) const;
  // If the server ended a scan because its caller `stalled`, the snapshot is kept, so that the
  // caller can resume at the same index. Like any other, it expires if it keeps much replaced data
  // on disk.
  void Release(const Name& name, bool stalled);

 private:
  mutable Mutex mu_;
  std::map<Name, std::shared_ptr<SnapshotSource>> snapshots_ ABSL_GUARDED_BY(mu_);
  std::deque<Name> stalled_scans_ ABSL_GUARDED_BY(mu_);  // The oldest first.
};

}  // namespace qs::internal
