// Announces commits to whoever has subscribed: WaitFor, and the parts of the node.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>

#include "absl/functional/function_ref.h"
#include "lib/util/mutex.h"
#include "qs/types.h"

namespace qs::internal {

// Holds the position that the node has announced, which the disk may be one commit ahead of.
// Thread-safe.
class CommitNotifier {
 public:
  // A set of the events below.
  using Events = uint8_t;
  static constexpr Events kReady = 1;      // The node has caught up. Happens once.
  static constexpr Events kChange = 2;     // A commit, a resync or a new lineage.
  static constexpr Events kHeartbeat = 4;  // Followers should be sent the node's state now.
  static constexpr Events kClose = 8;

  // While this exists, `notify` is called after each of `events`. It runs under the notifier's
  // lock, so it holds up commits, and of the notifier it may call only what is marked lock-free.
  class Subscription {
   public:
    Subscription(CommitNotifier& notifier, Events events, std::function<void()> notify);
    Subscription(const Subscription&) = delete;
    Subscription& operator=(const Subscription&) = delete;
    ~Subscription();

   private:
    friend class CommitNotifier;
    CommitNotifier& notifier_;
    const Events events_;
    const std::function<void()> notify_;
    std::list<const Subscription*>::iterator place_;
  };

  // Calls `notify` once, like a Subscription, when the node is ready and has reached `index`, or
  // closes. If that is so already, the constructor calls it. A commit pays only for those it ends.
  class IndexSubscription {
   public:
    IndexSubscription(CommitNotifier& notifier, Index index, std::function<void()> notify);
    IndexSubscription(const IndexSubscription&) = delete;
    IndexSubscription& operator=(const IndexSubscription&) = delete;
    ~IndexSubscription();

   private:
    friend class CommitNotifier;
    CommitNotifier& notifier_;
    const std::function<void()> notify_;
    // Guarded by the notifier's lock. None once `notify` has been called.
    std::optional<std::multimap<Index, IndexSubscription*>::iterator> place_;
  };

  struct Announced {
    bool ready = false;
    uint64_t generation = 0;
    Index index = 0;
    uint64_t generation_id = 0;
  };

  void Announce(Announced position);
  // Before a resync shows the data of a new generation, which may be at a lower index.
  void LowerIndexTo(Index index);
  void RequestHeartbeat();
  void Close();

  Announced position() const;

  // These are lock-free.
  Index index() const { return index_.load(std::memory_order_acquire); }
  bool ready() const { return ready_; }
  bool closed() const { return closed_; }
  // How many events of kChange, and of kHeartbeat, there have been.
  uint64_t changes() const { return changes_; }
  uint64_t heartbeats() const { return heartbeats_; }

 private:
  void Notify(Events event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void NotifyUpTo(Index index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  std::atomic<Index> index_ = 0;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> changes_ = 0;
  std::atomic<uint64_t> heartbeats_ = 0;

  mutable Mutex mu_;  // Taken inside the commit lock; never held across I/O.
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t generation_id_ ABSL_GUARDED_BY(mu_) = 0;
  std::list<const Subscription*> subscriptions_ ABSL_GUARDED_BY(mu_);
  std::multimap<Index, IndexSubscription*> by_index_ ABSL_GUARDED_BY(mu_);
};

// Blocks a thread until an event of a notifier makes a condition true. It has its own condition
// variable, so that neither other events nor Wake disturb other waiters. Thread-safe.
class Waiter {
 public:
  // It always wakes when the notifier closes.
  explicit Waiter(CommitNotifier& notifier, CommitNotifier::Events events = 0)
      : notifier_(notifier), events_(events | CommitNotifier::kClose) {}

  // Returns whether `condition` holds at the end. It may read only atomics.
  bool Await(absl::FunctionRef<bool()> condition, Deadline deadline);
  void SleepUntil(Deadline deadline) {
    Await([] { return false; }, deadline);
  }
  // Has Await check its condition again.
  void Wake();

 private:
  CommitNotifier& notifier_;
  const CommitNotifier::Events events_;
  Mutex mu_;  // Taken inside the notifier's.
  CondVar woken_;
};

}  // namespace qs::internal
