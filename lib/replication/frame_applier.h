// What a follower does with the frames of one stream. It has no network of its own.
#pragma once

#include <deque>
#include <memory>
#include <string_view>

#include "lib/db/core.h"
#include "lib/replication/chunk.h"
#include "lib/replication/send_clock.h"
#include "lib/replication/snapshot.h"

namespace qs::v1 {
class Frame;
}

namespace qs::internal {

// Commits sealed entries, each after its length, if they continue the node's history.
absl::Status ApplyEntries(Core& core, std::string_view entries);

// Create it just before sending the request. After an error it must be dropped.
class FrameApplier {
 public:
  FrameApplier(Core& core, bool snapshot_requested);

  // OutOfRange means that only a snapshot can bring this node into line with the parent.
  // `probed` is the latest reading of the parent's clock. A stream that lasts needs them.
  absl::Status Accept(const v1::Frame& frame, const ClockReading& probed = {});

  // A snapshot has been asked for, and has not been loaded yet.
  bool copying() const { return copying_; }
  // It has all that the parent had when it sent the last frame.
  bool caught_up() const { return promises_.empty(); }

 private:
  // Reaching `index` makes this node as fresh as `fresh_at`.
  struct Promise {
    Index index;
    absl::Duration fresh_at;
  };

  absl::Status CheckParent(const v1::Frame& frame);
  absl::Status AcceptBody(const v1::Frame& frame);
  absl::Status NoteProgress(Promise promise);

  Core& core_;
  bool copying_;
  SendClock send_clock_;
  Lineage lineage_;  // The parent's.
  bool lineage_adopted_ = false;
  ChunkAssembler assembler_;
  std::unique_ptr<SnapshotLoader> loader_;
  std::deque<Promise> promises_;
};

}  // namespace qs::internal
