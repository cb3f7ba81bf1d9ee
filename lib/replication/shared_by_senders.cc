#include "lib/replication/shared_by_senders.h"

#include <algorithm>
#include <string>
#include <utility>

#include "lib/db/log_tail.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// A replica passes the root's heartbeats on at once, and makes its own only when they stop. They go
// out between entries too: an entry is sent on before the replica has learnt its age.
Deadline NextHeartbeat(const Core& core) {
  return Deadline::After(core.sole_root() ? absl::Milliseconds(250) : absl::Milliseconds(400));
}

}  // namespace

// The chunk that starts at one entry.
struct SharedBySenders::Slot {
  Slot(std::shared_ptr<const Lineage> lineage, Index first)
      : lineage(std::move(lineage)), first(first) {}

  // The object stands for one database and one history. The database alone would not do: an entry
  // that was passed on may fail to commit, and a promote then gives its index to another.
  const std::shared_ptr<const Lineage> lineage;
  const Index first;
  Mutex encoding_mu;  // Held by a sender that may block, so that its like wait for the result.
  // These two are guarded by the lock of SharedBySenders.
  std::weak_ptr<const LogChunk> chunk;
  std::shared_ptr<const LogChunk> kept;  // Unless it is very large.
};

// The timer is the system's, since heartbeats are in real time and a sender may outlive its node's
// runtime.
SharedBySenders::SharedBySenders(Core& core)
    : core_(core),
      heartbeat_due_(NextHeartbeat(core)),
      on_heartbeat_(core.notifier(), CommitNotifier::kHeartbeat, [this] {
        MutexLock lock(mu_);
        heartbeat_due_ = NextHeartbeat(core_);
      }) {
  MutexLock lock(mu_);
  timer_ = Runtime::System().RunAt(heartbeat_due_, timer_guard_.Wrap([this] { Tick(); }));
}

SharedBySenders::~SharedBySenders() {
  timer_guard_.Close();
  MutexLock lock(mu_);
  Runtime::System().CancelTimer(timer_);
}

void SharedBySenders::Tick() {
  if (core_.closed()) return;
  bool due = false;
  {
    MutexLock lock(mu_);
    due = heartbeat_due_.passed();
  }
  if (due) core_.notifier().RequestHeartbeat();
  MutexLock lock(mu_);
  timer_ = Runtime::System().RunAt(heartbeat_due_, timer_guard_.Wrap([this] { Tick(); }));
}

std::shared_ptr<SharedBySenders::Slot> SharedBySenders::SlotFor(const Database& database,
                                                                Index first) {
  constexpr size_t kRecentChunks = 16;
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  MutexLock lock(mu_);
  const auto found = std::find_if(recent_.rbegin(), recent_.rend(), [&](const auto& slot) {
    return slot->lineage == lineage && slot->first == first;
  });
  if (found != recent_.rend()) return *found;
  if (recent_.size() == kRecentChunks) recent_.pop_front();
  return recent_.emplace_back(std::make_shared<Slot>(lineage, first));
}

absl::StatusOr<std::shared_ptr<const LogChunk>> SharedBySenders::ReadLog(const Database& database,
                                                                         Index first, Index last,
                                                                         bool may_block) {
  // A trimmed entry may still be in a recent chunk. Reading the log gives the proper error.
  if (first <= database.watermarks().log_trimmed) return Encode(database, first, last, may_block);
  const std::shared_ptr<Slot> slot = SlotFor(database, first);
  const auto find_or_encode = [&]() -> absl::StatusOr<std::shared_ptr<const LogChunk>> {
    {
      MutexLock lock(mu_);
      std::shared_ptr<const LogChunk> chunk = slot->chunk.lock();
      if (chunk != nullptr && chunk->last <= last) return chunk;
    }
    QS_ASSIGN_OR_RETURN(std::shared_ptr<const LogChunk> chunk,
                        Encode(database, first, last, may_block));
    if (chunk == nullptr) return chunk;
    MutexLock lock(mu_);
    slot->chunk = chunk;
    if (chunk->chunk.size() <= 2 * kChunkBytes) slot->kept = chunk;
    return chunk;
  };
  if (!may_block) return find_or_encode();
  MutexLock lock(slot->encoding_mu);
  return find_or_encode();
}

absl::StatusOr<std::shared_ptr<const LogChunk>> SharedBySenders::Encode(const Database& database,
                                                                        Index first, Index last,
                                                                        bool may_block) {
  // Compressing more than this would hold up the commit on whose thread it may run.
  constexpr size_t kMostWithoutBlocking = size_t{64} << 10;
  std::string entries;
  Index reached = first - 1;
  uint32_t format = 0;
  // A chunk ends before an entry of a newer format, so that an older follower gets all it can read.
  const auto add = [&](std::string_view entry, uint32_t entry_format) {
    if (format == 0) format = entry_format;
    if (entry_format > format) return false;
    PutBytes(entries, entry);
    ++reached;
    return entries.size() < kChunkBytes;
  };
  const auto add_from_disk = [&](std::string_view entry) {
    const bool known = format == kNewestFormat || database.format() == kFirstFormat;
    return add(entry, known ? kFirstFormat : FormatOfEntry(entry));
  };
  while (reached < last) {
    const auto kept = core_.log_tail().Find(database, reached + 1);
    if (kept == nullptr) break;
    if (!may_block && entries.size() + kept->encoded.size() > kMostWithoutBlocking) return nullptr;
    if (!add(kept->encoded, kept->decoded.format())) break;
  }
  if (entries.empty() && may_block) {
    QS_RETURN_IF_ERROR(database.ReadLog(first, std::min(last, database.index()), add_from_disk));
  }
  if (entries.empty()) return nullptr;
  core_.counters().Increment(Counter::kEntriesEncoded, reached + 1 - first);
  return std::make_shared<const LogChunk>(LogChunk{Chunk(entries), reached, format});
}

}  // namespace qs::internal
