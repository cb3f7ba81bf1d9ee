// Checks the frames of one stream against the node's history, and applies them. It has no network.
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

  // `probed` is the latest reading of the parent's clock. Without new ones, the node's age drifts.
  absl::Status Accept(const v1::Frame& frame, const ClockReading& probed = {});

  // A snapshot has been asked for, and has not been loaded yet.
  bool copying() const { return copying_; }
  // Accept failed because the node has writes that the parent's later generation lacks.
  bool diverged() const { return diverged_; }
  // The node has all that the parent had when it sent the last frame.
  bool caught_up() const { return unreached_.empty(); }

 private:
  // The parent's state in one frame. Once this node reaches `index`, it is as fresh as `fresh_at`.
  struct Checkpoint {
    Index index;
    absl::Duration fresh_at;
  };

  absl::Status CheckParent(const v1::Frame& frame);
  absl::Status AcceptBody(const v1::Frame& frame);
  absl::Status NoteProgress(Checkpoint checkpoint);

  Core& core_;
  bool copying_;
  bool diverged_ = false;
  SendClock send_clock_;
  Lineage lineage_;  // The parent's.
  bool lineage_adopted_ = false;
  ChunkAssembler assembler_;
  std::unique_ptr<SnapshotLoader> loader_;
  std::deque<Checkpoint> unreached_;
};

}  // namespace qs::internal
