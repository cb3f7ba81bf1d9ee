#include "lib/rpc/server/snapshot_table.h"

namespace qs::internal {

void SnapshotTable::Add(const Name& name, std::shared_ptr<SnapshotSource> snapshot) {
  if (name.second == 0) return;
  MutexLock lock(mu_);
  snapshots_.insert({name, std::move(snapshot)});
}

absl::StatusOr<std::shared_ptr<SnapshotSource>> SnapshotTable::Find(const Name& name) const {
  if (name.second == 0) return nullptr;
  MutexLock lock(mu_);
  if (const auto it = snapshots_.find(name); it != snapshots_.end()) return it->second;
  return absl::OutOfRangeError(
      "the snapshot is too old: it ended with its connection, or was that of a scan paused "
      "before too many others");
}

void SnapshotTable::Release(const Name& name, bool stalled) {
  constexpr size_t kMostStalledScans = 1024;
  if (name.second == 0) return;
  MutexLock lock(mu_);
  std::erase(stalled_scans_, name);
  if (!stalled) {
    snapshots_.erase(name);
    return;
  }
  stalled_scans_.push_back(name);
  if (stalled_scans_.size() <= kMostStalledScans) return;
  snapshots_.erase(stalled_scans_.front());
  stalled_scans_.pop_front();
}

}  // namespace qs::internal
