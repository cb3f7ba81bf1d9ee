// Deletes the keys whose time to live has passed.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "lib/db/core.h"
#include "lib/db/root_writer.h"
#include "lib/util/logging.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// It works while its node is a root that may write, so a replica's starts at a promote. It reads
// the expiry index only when a key is due, and has no timer while no key has a time to live.
//
// Several roots on etcd may each try to delete a key. Every try is judged against the newest data
// when it commits, so only the first is written.
class KeyExpirer final : public Component {
 public:
  KeyExpirer(Core& core, RootWriter& writer) : core_(core), writer_(writer) {}

  void Start() override;
  // Deletes all keys that are due.
  absl::Status Work(MaintenanceMode mode) override;
  void Stop() override;

 private:
  bool Leads() const;
  void OnChange();
  // Asks for a run in the background.
  void Request();
  // Sets the timer for `due_micros_`.
  void Schedule() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Run();
  // Makes one write at most. Returns whether further keys may be due.
  absl::StatusOr<bool> ExpireSome();

  Core& core_;
  RootWriter& writer_;
  std::optional<CommitNotifier::Subscription> on_change_;
  CallbackGuard guard_;
  // The database whose index has been read, or 0, and the time before which nothing in it is due.
  std::atomic<uint64_t> serial_ = 0;
  std::atomic<int64_t> due_micros_ = Expiry::kNever;

  Mutex work_mu_;  // Taken before the commit lock.
  // The index has nothing before this key. Seeking to its start would step over every deleted
  // entry.
  std::string floor_ ABSL_GUARDED_BY(work_mu_);

  Mutex mu_;  // Taken inside the notifier's.
  bool running_ ABSL_GUARDED_BY(mu_) = false;
  bool requested_ ABSL_GUARDED_BY(mu_) = false;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
  TimerId timer_ ABSL_GUARDED_BY(mu_);
  StatusChanges failures_{absl::Minutes(1)};  // Used only by Run.
};

}  // namespace qs::internal
