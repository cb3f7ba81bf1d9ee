// A node's watchers by prefix, so that a commit costs nothing for those that it does not concern.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "lib/db/commit_notifier.h"
#include "lib/db/freshness.h"
#include "lib/db/log_holds.h"
#include "lib/storage/database.h"
#include "lib/storage/log_entry.h"
#include "lib/util/mutex.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Every entry is matched against the prefixes before it commits. An entry that touches a watcher's
// prefix is a hit for that watcher. So a watcher can move its cursor up to its first hit without
// reading the log, and needs none of the log until it has one. Thread-safe.
class WatchRegistry {
 public:
  // One watcher's part. Its fields are guarded by the registry's lock.
  class Registration {
   public:
    // `hold` is renewed while the watcher needs the log, and released while it does not.
    Registration(WatchRegistry& registry, const std::string& prefix, absl::Duration max_age,
                 LogHolds::Hold& hold);
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

    // The watcher has dealt with every entry up to `cursor`, which is in the history of the
    // database with that serial.
    void MoveTo(uint64_t serial, const Cursor& cursor);
    // The watcher has lost its place.
    void Forget();
    // The last MoveTo's cursor, moved past the entries that are known to miss the prefix.
    std::optional<Cursor> place() const;

    // These two wait until the watcher may have something to do. While the registry knows no place
    // for it in the current database, that is once publications() differs from `seen`.
    void Await(std::optional<uint64_t> seen, Deadline deadline);
    // `ready` replaces one that has not run. Unless it runs at once, it runs and is destroyed under
    // the registry's lock, so it must not own the watcher.
    void OnReady(std::optional<uint64_t> seen, std::function<void()> ready);
    // The same, for a watcher that has work which must wait, and that calls Wake itself.
    void OnWake(std::function<void()> ready);
    // Ends the waits in progress.
    void Wake();
    // The same, and for all later ones too.
    void Cancel();
    bool cancelled() const { return cancelled_; }

   private:
    friend class WatchRegistry;
    static constexpr Index kNoHit = UINT64_MAX;

    // Whether the registry is sure that no entry after the place, committed or not, is a hit.
    bool idle() const {
      return tracked_ && place_->index >= matched_after_ && first_hit_ == kNoHit;
    }
    std::optional<Cursor> PlaceLocked() const;
    // Returns false if the watcher has something to do. Otherwise it will be woken when it has.
    bool PrepareToWait(std::optional<uint64_t> seen);
    void WakeLocked();

    WatchRegistry& registry_;
    const absl::Duration max_age_;
    LogHolds::Hold& hold_;
    std::multimap<std::string, Registration*, std::less<>>::iterator by_prefix_;
    std::optional<std::multimap<absl::Duration, Registration*>::iterator> by_max_age_;

    std::optional<Cursor> place_;
    bool tracked_ = false;     // There is a place, and it is in the current database.
    Index matched_after_ = 0;  // Every later entry has been matched against the prefix.
    // The range of the hits that the watcher has not passed. Between them it reads every entry.
    Index first_hit_ = kNoHit;
    Index last_hit_ = 0;

    std::atomic<bool> cancelled_ = false;
    std::function<void()> ready_;
    CondVar woken_;
  };

  WatchRegistry(CommitNotifier& notifier, const Freshness& freshness);
  ~WatchRegistry();

  // How many calls of Publish there have been.
  uint64_t publications() const { return publications_; }

  // These two need the commit lock.

  // Notes the hits of an entry that is about to be committed. `mutations` is called only if there
  // are watchers.
  void Match(Index index, absl::FunctionRef<MutationList()> mutations);
  // Call it after every commit, and every change of database or lineage. It wakes the watchers.
  void Publish(const Database& database);

 private:
  void NoteHits(std::string_view key, Index index);
  void Close();
  // One timer wakes all the watchers whose max_age the node has exceeded.
  void ScheduleAgeCheck();
  void CheckAges();

  const Freshness& freshness_;
  std::atomic<uint64_t> publications_ = 0;

  mutable Mutex mu_;  // Guards the fields below. Taken inside the commit lock and the notifier's.
  std::multimap<std::string, Registration*, std::less<>> by_prefix_;
  std::multimap<absl::Duration, Registration*> by_max_age_;  // Those that have one.
  absl::flat_hash_set<Registration*> to_wake_;               // At the next Publish.
  Index matched_ = 0;                                        // The last entry given to Match.
  // The database as of the last Publish.
  uint64_t serial_ = 0;
  Index index_ = 0;
  std::shared_ptr<const Lineage> lineage_;
  bool ready_ = false;
  bool closed_ = false;
  std::optional<TimerId> age_timer_;

  CallbackGuard timer_guard_;
  const CommitNotifier::Subscription on_close_;
};

}  // namespace qs::internal
