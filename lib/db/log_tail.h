// The newest entries of the log, in memory, for the followers and watchers that are in step.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <string_view>

#include "lib/db/commit_notifier.h"
#include "lib/storage/database.h"
#include "lib/storage/log_entry.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// It is only a cache: whoever misses reads the log on disk. It holds nothing while it has no
// subscription. Thread-safe.
class LogTail {
 public:
  static constexpr size_t kMaxBytes = size_t{4} << 20;
  // A larger entry is not kept, so that a large batch is not in memory twice.
  static constexpr size_t kMaxEntryBytes = size_t{1} << 20;

  struct Entry {
    std::string encoded;  // Sealed and with its values, on a proxy too.
    LogEntry decoded;     // Views `encoded`.
  };

  // While this exists, the tail keeps entries. If there is a `wake`, it is called whenever
  // followers have something to be sent: entries, a lineage, a heartbeat or the node's close. See
  // LogSender for what it may do.
  class Subscription {
   public:
    explicit Subscription(LogTail& tail, std::function<void()> wake = nullptr);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription();

   private:
    LogTail& tail_;
    const std::function<void()> wake_;
    std::list<const std::function<void()>*>::iterator place_;
  };

  explicit LogTail(CommitNotifier& notifier);

  // The last entry that followers may be sent. It is beyond the database's index while a follower
  // syncs entries that it has checked.
  Index LastToSend(const Database& database) const;
  // Null unless the entry is here, has not been trimmed and is at most LastToSend.
  std::shared_ptr<const Entry> Find(const Database& database, Index index) const;
  size_t bytes() const;

  // The rest needs the commit lock.

  // Adds an entry of the commit that is being built. Returns null if it is not kept.
  std::shared_ptr<const Entry> Append(std::string_view encoded);
  // Lets followers have the appended entries before they are durable here.
  void PassOn();
  // Call it after every commit, even one that failed, and every change of database or lineage. It
  // drops the entries that `database` lacks.
  void Publish(const Database& database);

 private:
  Index LastToSendLocked(const Database& database) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void WakeSubscribers();

  std::atomic<size_t> subscriptions_ = 0;

  mutable Mutex mu_;  // No other lock is taken inside it.
  // Consecutive entries of the database with that serial.
  std::deque<std::shared_ptr<const Entry>> entries_ ABSL_GUARDED_BY(mu_);
  uint64_t serial_ ABSL_GUARDED_BY(mu_) = 0;
  size_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  // What the subscribers were last woken for.
  Index published_ ABSL_GUARDED_BY(mu_) = 0;
  std::shared_ptr<const Lineage> lineage_ ABSL_GUARDED_BY(mu_);

  Mutex wakers_mu_;  // Held while they run. Taken inside the commit lock and the notifier's.
  std::list<const std::function<void()>*> wakers_ ABSL_GUARDED_BY(wakers_mu_);
  const CommitNotifier::Subscription on_heartbeat_or_close_;
};

}  // namespace qs::internal
