// Following the changes under a prefix.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/types.h"

namespace qs {

struct WatchOptions {
  std::string prefix = {};
  // Report the changes after this place. Without it, start with the current contents.
  std::optional<Cursor> after = {};
  bool keys_only = false;  // Values come back empty.
  // Next fails with Unavailable while the node's view of the root may be older than this, so that
  // a node that is cut off does not pass for a quiet one.
  absl::Duration max_age = absl::InfiniteDuration();
};

struct Change {
  std::string key;
  std::optional<Entry> entry;  // None for a delete.

  bool operator==(const Change&) const = default;
};

struct WatchEvent {
  enum class Kind : uint8_t {
    kReset,     // The changes since the cursor are unknown: forget everything. Contents follow.
    kContents,  // A part of the contents at one index, in key order.
    kSynced,    // The contents are complete.
    kBatch,     // All that one write changed under the prefix, in key order.
  };

  Kind kind = Kind::kBatch;
  std::vector<Change> changes;
  Cursor cursor;  // Set for kSynced and kBatch.
};

// Delivers every change exactly once and in order, or a reset. It reads the node's log at its own
// pace, so it never delays replication; one that falls behind the log is reset. So is one that
// pauses among the contents for longer than a Snapshot may be left unused. Only Cancel is
// thread-safe.
class Watcher {
 public:
  virtual ~Watcher() = default;

  // Waits for the next event. Returns DeadlineExceeded if there is none within `timeout`, and
  // Cancelled once the reader is closed. No error loses an event: call again to go on.
  virtual absl::StatusOr<WatchEvent> Next(absl::Duration timeout) = 0;

  // Where to resume. It also moves past writes outside the prefix. None while the contents are
  // incomplete.
  virtual std::optional<Cursor> cursor() const = 0;

  // Makes the Next in progress, and every later one, return Cancelled. The library's watchers
  // implement this and OnReady.
  virtual void Cancel() {}

  // For hosts that keep no thread waiting in Next. Calls `ready` once, at once or later on any
  // thread, when Next has something to return: an event, or an error other than its timeout. It may
  // also be called needlessly. `ready` must not block or call the library, so have it schedule a
  // Next with a zero timeout. A later call replaces a `ready` that has not run, and none runs after
  // the watcher's destructor has returned.
  virtual absl::Status OnReady(std::function<void()> /*ready*/) {  // NOLINT(*-value-param)
    return absl::UnimplementedError("this watcher can only be waited for");
  }
};

}  // namespace qs
