// The one source of time, timers, background threads and random numbers.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "absl/time/time.h"
#include "lib/util/deadline.h"

namespace qs::internal {

using Task = std::function<void()>;
using TimerId = std::pair<Deadline::TimePoint, uint64_t>;

// The pools are separate so that hosts' callbacks cannot starve the work that they wait for.
enum class Pool : uint8_t { kBackground, kCallbacks };

// This class is the real thing, and a test overrides the calls that it wants to control. Whatever
// belongs to a node uses that node's runtime. Thread-safe.
class Runtime {
 public:
  // For what belongs to no node, such as a client.
  static Runtime& System();
  virtual ~Runtime() = default;

  // The date, which may jump either way.
  virtual absl::Time Wall() const;
  // The time since the machine started, suspended time included. It never jumps.
  virtual absl::Duration Uptime() const;

  // `task` runs on the one timer thread and must not block.
  virtual TimerId RunAt(Deadline deadline, Task task);
  // Does not wait for a task that has started.
  virtual void CancelTimer(const TimerId& id);
  virtual void RunSoon(Pool pool, Task task);

  // Never 0.
  virtual uint64_t RandomId();
};

}  // namespace qs::internal
