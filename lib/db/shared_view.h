// One RocksDB snapshot for all the reads at one index.
#pragma once

#include <memory>
#include <utility>

#include "lib/db/core.h"
#include "lib/db/pinned_view.h"

namespace qs::internal {

// The node keeps the latest until its next commit, or for half a second, so that it holds no
// replaced data on its own account. Thread-safe.
class SharedView {
 public:
  // The data as it is now.
  static absl::StatusOr<std::shared_ptr<SharedView>> Current(Core& core);

  SharedView(Core& core, uint64_t era, HotTable::Ticket ticket, View view)
      : point_{view.head.index, era},
        ticket_(ticket),
        pinned_(core.shared_from_this(), std::move(view)) {}

  const ReadPoint& point() const { return point_; }
  // For offering the hot table a value that was read through the view.
  HotTable::Ticket ticket() const { return ticket_; }
  PinnedView& pinned() { return pinned_; }

 private:
  const ReadPoint point_;
  const HotTable::Ticket ticket_;
  PinnedView pinned_;
};

absl::StatusOr<ReadPoint> PointOnDisk(Core& core);

// Where a read that begins now may be made, without a view. It is never below an index that an
// earlier read has shown.
inline absl::StatusOr<ReadPoint> CurrentPoint(Core& core) {
  const uint64_t era = core.cache().era();
  if (core.cache().commit_sequence() % 2 != 0 || !core.ready() || core.closed()) [[unlikely]] {
    return PointOnDisk(core);
  }
  return ReadPoint{core.index(), era};
}

}  // namespace qs::internal
