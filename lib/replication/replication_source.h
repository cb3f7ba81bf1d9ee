// A node as an upstream: what its log senders share, and its answers to Fetch calls.
#pragma once

#include <cstdint>
#include <memory>

#include "lib/db/core.h"
#include "lib/replication/chunk.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

class FetchResults;
class SharedBySenders;

// Limits the snapshots that a server sends at once, and their rate together. Thread-safe.
class SnapshotLimiter {
 public:
  SnapshotLimiter(int max_snapshots, uint64_t bytes_per_second)
      : free_slots_(max_snapshots), bytes_per_second_(bytes_per_second) {}

  // The slot is free again when the result is destroyed.
  absl::StatusOr<std::shared_ptr<void>> Enter();
  // Books `bytes` against the rate, and returns when they may be sent.
  Deadline Schedule(size_t bytes);
  // The size for a snapshot's chunks: what the rate allows in about a tenth of a second.
  size_t chunk_bytes() const;

 private:
  Mutex mu_;
  int free_slots_ ABSL_GUARDED_BY(mu_);
  const uint64_t bytes_per_second_;
  Deadline free_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

// Thread-safe. It must outlive its log senders.
class ReplicationSource {
 public:
  ReplicationSource(std::shared_ptr<Core> core, SnapshotLimiter& limiter)
      : core_(std::move(core)), limiter_(limiter) {}

  const std::shared_ptr<Core>& core() const { return core_; }
  SnapshotLimiter& limiter() const { return limiter_; }

  // Fails on a proxy, and until the node is ready.
  absl::StatusOr<std::shared_ptr<Database>> FullDatabase() const;

  // Answers any of the uses of Fetch that replication.proto lists. `later` is for FetchServer.
  absl::Status Fetch(const v1::FetchRequest& request, v1::FetchReply& reply,
                     FetchResults* later = nullptr) const;

  // It lives for as long as there is a sender.
  std::shared_ptr<SharedBySenders> Share();

 private:
  const std::shared_ptr<Core> core_;
  SnapshotLimiter& limiter_;
  Mutex mu_;
  std::weak_ptr<SharedBySenders> shared_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
