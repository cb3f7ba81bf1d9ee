// The parent's side of one follower's stream.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "lib/replication/replication_source.h"
#include "lib/replication/snapshot.h"

namespace qs::internal {

// The frames for one follower. They are read from disk as the follower takes them, so one that
// stalls costs a single chunk of memory. Only one thread may call Next.
class LogSender {
 public:
  LogSender(ReplicationSource& source, v1::FollowRequest request);

  // Waits for something to send, a heartbeat at the least; false if the deadline passes first.
  absl::StatusOr<bool> Next(v1::Frame& frame, Deadline deadline);

  void Cancel();
  void RequestHeartbeat();
  // Sends no entry beyond `last`.
  void Limit(Index last);

 private:
  absl::Status Begin(const std::shared_ptr<Database>& database, v1::Frame& frame);
  absl::Status FillBody(const Database& database, v1::Frame& frame);
  absl::Status ContinueSnapshot(v1::Frame& frame);
  // Returns whether the frame carries a new lineage.
  absl::StatusOr<bool> FillState(v1::Frame& frame);

  ReplicationSource& source_;
  Core& core_;
  const v1::FollowRequest request_;
  const absl::Duration started_;
  // Released last, so that a child which is no longer counted holds no log and no snapshot.
  std::shared_ptr<void> child_place_;
  const std::shared_ptr<LogHolds::Hold> hold_;
  Waiter waiter_{core_.notifier(), CommitNotifier::kChange | CommitNotifier::kHeartbeat};
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> heartbeat_requested_ = false;
  std::atomic<Index> limit_ = UINT64_MAX;

  uint64_t database_serial_ = 0;  // 0 until the first frame is sent.
  std::shared_ptr<const Lineage> lineage_sent_;
  Index sent_ = 0;
  uint64_t heartbeats_ = 0;
  Deadline heartbeat_at_ = Deadline::Now();

  std::shared_ptr<void> snapshot_slot_;
  std::optional<HandleRegistry::Handle<SnapshotReader>> snapshot_;
  std::shared_ptr<const Chunk> chunk_;  // Being sent.
  size_t chunk_offset_ = 0;
  Deadline chunk_due_ = Deadline::Now();
};

}  // namespace qs::internal
