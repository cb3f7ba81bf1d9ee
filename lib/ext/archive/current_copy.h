// The read cache's copy of one database's CURRENT, and the long polls that wait for it to change.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "lib/ext/archive/format.h"
#include "lib/util/tasks.h"
#include "qs/archive_cache.h"

namespace qs::internal {

// Thread-safe.
class CurrentCopy {
 public:
  using Done = std::function<void(absl::StatusOr<ArchiveCache::Current>)>;

  // Keeps the copy across restarts in the file `name` of `folder`. `on_poll` gets each outcome.
  CurrentCopy(std::shared_ptr<Bucket> bucket, std::string folder, std::string name,
              absl::Duration interval, std::function<void(const absl::Status&)> on_poll);
  ~CurrentCopy();

  // As in ArchiveCache.
  void Get(uint64_t known, absl::Duration wait, Done done);
  void ReleaseLongPolls();
  size_t long_polls() const;

 private:
  struct Copy {
    std::string bytes;
    Manifest manifest;
    // Uptimes: when the bucket last showed this copy, and the earliest that it can have been
    // written.
    absl::Duration confirmed_at;
    absl::Duration written_after;
  };
  struct LongPoll {
    Done done;
    TimerId timer;
  };

  absl::Status Refresh();
  std::string ReadSaved() const;  // Empty if it cannot be read.
  absl::StatusOr<ArchiveCache::Current> Answer() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Answers one long poll, or all.
  void Finish(std::optional<uint64_t> id);

  const std::shared_ptr<Bucket> bucket_;
  const std::string folder_;
  const std::string name_;
  CancellationToken cancellation_;
  CallbackGuard guard_;

  mutable Mutex mu_;
  std::optional<Copy> copy_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, LongPoll> long_polls_ ABSL_GUARDED_BY(mu_);
  uint64_t last_id_ ABSL_GUARDED_BY(mu_) = 0;
  bool released_ ABSL_GUARDED_BY(mu_) = false;
  PeriodicTask poll_;
};

}  // namespace qs::internal
