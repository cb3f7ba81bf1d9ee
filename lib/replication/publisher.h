// The parent's side of replication: feeds for followers, and answers to fetches.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "lib/node/core.h"
#include "lib/replication/chunk.h"
#include "lib/replication/snapshot.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

// Limits the snapshots that a server sends at once, and their rate together. Thread-safe.
class SnapshotLimiter {
 public:
  SnapshotLimiter(int max_snapshots, uint64_t bytes_per_second)
      : free_slots_(max_snapshots), bytes_per_second_(bytes_per_second) {}

  // The slot is free again when the result is destroyed.
  absl::StatusOr<std::shared_ptr<void>> Enter();
  // When `bytes` more may be sent.
  Deadline Schedule(size_t bytes);
  // About a tenth of a second's worth.
  size_t chunk_bytes() const;

 private:
  Mutex mu_;
  int free_slots_ ABSL_GUARDED_BY(mu_);
  const uint64_t bytes_per_second_;
  Deadline free_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

// Thread-safe. It must outlive its feeds.
class Publisher {
 public:
  struct LogChunk {
    Chunk chunk;
    Index last = 0;
  };

  Publisher(std::shared_ptr<Core> core, SnapshotLimiter& limiter)
      : core_(std::move(core)), limiter_(limiter) {}

  const std::shared_ptr<Core>& core() const { return core_; }
  SnapshotLimiter& limiter() const { return limiter_; }

  absl::Status Fetch(const v1::FetchRequest& request, v1::FetchReply& reply) const;

  // Entries from `first` on, no further than `last`. Followers in step share one encoding.
  absl::StatusOr<std::shared_ptr<const LogChunk>> ReadLog(const Database& database, Index first,
                                                          Index last);

 private:
  struct Shared;

  const std::shared_ptr<Core> core_;
  SnapshotLimiter& limiter_;
  Mutex mu_;
  std::deque<std::shared_ptr<Shared>> recent_ ABSL_GUARDED_BY(mu_);
};

// The frames for one follower. They are read from disk as the follower takes them, so one that
// stalls costs a single chunk of memory. Only one thread may call Next.
class Feed {
 public:
  Feed(Publisher& publisher, v1::FollowRequest request);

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

  Publisher& publisher_;
  Core& core_;
  const v1::FollowRequest request_;
  const absl::Duration started_;
  const std::shared_ptr<LogHolds::Hold> hold_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> heartbeat_requested_ = false;
  std::atomic<Index> limit_ = UINT64_MAX;

  uint64_t database_ = 0;  // Its serial, once the first frame is sent.
  std::shared_ptr<const Lineage> lineage_sent_;
  Index sent_ = 0;
  uint64_t pulses_ = 0;
  Deadline heartbeat_at_ = Deadline::Now();

  std::shared_ptr<void> child_place_;
  std::shared_ptr<void> snapshot_slot_;
  std::optional<Leases::Lease<SnapshotReader>> snapshot_;
  std::shared_ptr<const Chunk> chunk_;  // Being sent.
  size_t chunk_offset_ = 0;
  Deadline chunk_due_ = Deadline::Now();
};

}  // namespace qs::internal
