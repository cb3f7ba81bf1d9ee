// The timer thread and the pools behind Runtime, which all nodes of a process share. Each pool
// keeps one thread, so that work goes on while the system has none to give; the others start when
// needed and end when idle.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace qs::internal {

// Starts the timer thread, and the one permanent thread of each pool.
absl::Status StartSharedThreads();

// A task of Pool::kCallbacks calls the host's code through this. While that blocks, the pool adds
// threads for the tasks behind it.
void RunHostCallback(absl::FunctionRef<void()> callback);
// ResourceExhausted while the host's callbacks hold every thread that the pool may have.
absl::Status CheckCallbackThreads();

}  // namespace qs::internal
