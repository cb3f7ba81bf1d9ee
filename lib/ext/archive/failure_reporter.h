// Counts the failures of one of an archive's activities, and logs when they begin and end.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "lib/db/core.h"
#include "lib/util/logging.h"

namespace qs::internal {

// One thread calls Note.
class FailureReporter {
 public:
  FailureReporter(const Core& core, std::string activity)
      : core_(core), activity_(std::move(activity)) {}

  void Note(const absl::Status& status);
  bool failing() const { return failing_; }
  void Report(NodeStats& stats) const;

 private:
  const Core& core_;
  const std::string activity_;
  // Only a new code is logged, since the messages name objects and so differ each time.
  StatusChanges changes_{absl::InfiniteDuration()};
  std::atomic<bool> failing_ = false;
  std::atomic<uint64_t> failures_ = 0;
};

}  // namespace qs::internal
