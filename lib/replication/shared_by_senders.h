// What the log senders of one node do once for all of them: encoding entries, and timing
// heartbeats.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "lib/db/core.h"
#include "lib/replication/chunk.h"
#include "lib/util/tasks.h"

namespace qs::internal {

struct LogChunk {
  Chunk chunk;
  Index last = 0;
  uint32_t format = 0;  // That of its first entry. None of the others has a newer one.
};

// Thread-safe.
class SharedBySenders {
 public:
  explicit SharedBySenders(Core& core);
  ~SharedBySenders();

  // Entries from `first` on, no further than `last`. Followers in step share one encoding. Null if
  // it would have had to block, or if entries that were passed on have since failed to commit.
  absl::StatusOr<std::shared_ptr<const LogChunk>> ReadLog(const Database& database, Index first,
                                                          Index last, bool may_block);

 private:
  struct Slot;

  std::shared_ptr<Slot> SlotFor(const Database& database, Index first);
  absl::StatusOr<std::shared_ptr<const LogChunk>> Encode(const Database& database, Index first,
                                                         Index last, bool may_block);
  // Asks for a heartbeat unless there has been one lately, and sets the timer again.
  void Tick();

  Core& core_;
  Mutex mu_;  // Of other locks, only the timers' is taken inside it.
  std::deque<std::shared_ptr<Slot>> recent_ ABSL_GUARDED_BY(mu_);
  Deadline heartbeat_due_ ABSL_GUARDED_BY(mu_);
  TimerId timer_ ABSL_GUARDED_BY(mu_);
  CallbackGuard timer_guard_;
  const CommitNotifier::Subscription on_heartbeat_;
};

}  // namespace qs::internal
