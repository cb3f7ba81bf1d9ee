// Which of an archive's objects may go, and how a reader keeps those that it needs.
#pragma once

#include <cstdint>
#include <memory>

#include "lib/ext/archive/format.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Deletes all that precedes the newest snapshot older than `retention`, unless it is pinned, and
// returns how many objects that was. Only the bucket's own clock is used.
absl::StatusOr<uint64_t> ExpireObjects(Bucket& bucket, absl::Duration retention,
                                       const RetryPolicy& retry,
                                       const Runtime& runtime = Runtime::System());

// A lease, stored in the bucket: while it lives, no object that holds `index` or a later one
// expires. It reports no errors, since a reader that may not write relies on the retention alone.
class Pin {
 public:
  // Waits a short while for the pin to be written, and renews it in the background.
  Pin(std::shared_ptr<Bucket> bucket, Index index);
  ~Pin();

 private:
  const std::shared_ptr<Bucket> bucket_;
  const std::string name_;
  CancellationToken cancellation_;
  CancellationToken tried_;  // Reached once the first write has ended.
  bool written_ = false;     // Only `renewal_` touches it, until that has stopped.
  PeriodicTask renewal_;
};

}  // namespace qs::internal
