// The parent's side of one follower's stream.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "lib/db/log_tail.h"
#include "lib/replication/replication_source.h"
#include "lib/replication/snapshot.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// The frames for one follower. They are made as the follower takes them, so one that stalls costs a
// single chunk of memory. It needs no thread: call Poll until it has nothing, and again once the
// waker has run. Calls of Poll must not overlap, but may come from any thread.
class LogSender {
 public:
  enum class Polled : uint8_t {
    kFrame,
    kNothing,    // The waker runs when that may have changed.
    kNeedsDisk,  // Call again with `may_block`. The waker need not run meanwhile.
  };

  // `waker` says that Poll may have something. It runs
  //   - for new entries or a new lineage, on the committing thread under the commit lock, which on
  //     a follower is before its sync;
  //   - for a heartbeat or a close, on the thread that asks for it, under the notifier's lock. The
  //     timer thread asks for all the followers of a node at once;
  //   - for a paced chunk of a snapshot, on the timer thread;
  //   - inside Cancel, RequestHeartbeat and Limit.
  // So it may run on two threads at once, during a Poll, needlessly, and before this constructor
  // has returned, though never after the destructor has.
  //
  // It holds up commits, so it must not block. It may call Poll without `may_block` and start an
  // asynchronous write, but must call nothing else of the node, nor create or destroy a sender. A
  // lock that it takes may be held around Poll without `may_block`, but around no other call of the
  // node or a sender, the constructor and destructor included.
  LogSender(ReplicationSource& source, v1::FollowRequest request, std::function<void()> waker);
  ~LogSender();

  // Without `may_block` it uses only memory, and takes no lock that is held across I/O. That is
  // enough for a follower that is in step. An error ends the stream.
  absl::StatusOr<Polled> Poll(v1::Frame& frame, bool may_block);

  // These are thread-safe.
  void Cancel();
  void RequestHeartbeat();
  // Sends no entry beyond `last`.
  void Limit(Index last);

 private:
  absl::Status Begin(const std::shared_ptr<Database>& database);
  absl::Status CheckSame(const Database& database) const;
  // Fails if the follower cannot read `format`, which `what` is in.
  absl::Status CheckReads(uint32_t format, std::string_view what) const;
  // Returns false if it would have had to block.
  absl::StatusOr<bool> FillBody(const Database& database, bool may_block, v1::Frame& frame);
  absl::Status ContinueSnapshot(v1::Frame& frame);
  absl::Status FillState(v1::Frame& frame);

  ReplicationSource& source_;
  Core& core_;
  const v1::FollowRequest request_;
  const std::function<void()> waker_;
  const absl::Duration started_;
  // Released last, so that a child which is no longer counted holds no log and no snapshot.
  std::shared_ptr<void> child_place_;
  const std::shared_ptr<SharedBySenders> shared_;
  const std::shared_ptr<LogHolds::Hold> hold_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> heartbeat_requested_ = false;
  std::atomic<Index> limit_ = UINT64_MAX;

  uint64_t database_serial_ = 0;                 // 0 until the stream has begun.
  std::shared_ptr<const Lineage> lineage_sent_;  // Null until the first frame.
  Index sent_ = 0;
  uint64_t heartbeats_;  // The notifier's count, as of the last frame.

  std::shared_ptr<void> snapshot_slot_;
  std::optional<HandleRegistry::Handle<SnapshotReader>> snapshot_;
  std::optional<v1::SnapshotBegin> snapshot_begin_;  // Until it is sent.
  std::shared_ptr<const Chunk> chunk_;               // Being sent.
  size_t chunk_offset_ = 0;
  Deadline chunk_due_ = Deadline::Now();
  std::optional<TimerId> chunk_timer_;
  CallbackGuard chunk_timer_guard_;

  // Last, since the waker may call Poll for as long as this exists.
  std::optional<LogTail::Subscription> subscription_;
};

// A sender for a caller that has a thread to spare.
class BlockingLogSender {
 public:
  BlockingLogSender(ReplicationSource& source, v1::FollowRequest request);

  // Waits for something to send, a heartbeat at the least; false if the deadline passes first.
  absl::StatusOr<bool> Next(v1::Frame& frame, Deadline deadline);
  LogSender& sender() { return sender_; }

 private:
  void Wake();

  Mutex mu_;
  CondVar woken_;
  bool pending_ ABSL_GUARDED_BY(mu_) = false;  // The waker has run since the last wait.
  LogSender sender_;
};

}  // namespace qs::internal
