// The timer thread and the pools behind Runtime, which all nodes of a process share. A pool that
// has been used keeps one thread, so that work goes on while the system has none to give; the
// others start when needed and end when idle.
#pragma once

#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace qs::internal {

// Starts the timer thread, and the permanent thread of Pool::kBackground.
absl::Status StartSharedThreads();

// RocksDB's flushes and compactions have a pool of their own, since background tasks wait for them.
inline constexpr int kStorageThreads = 4;
absl::Status StartStoragePool();
void RunStorageJob(std::function<void()> job);

// A task of Pool::kCallbacks calls the host's code through this. While that blocks, the pool adds
// threads for the tasks behind it.
void RunHostCallback(absl::FunctionRef<void()> callback);
// ResourceExhausted while the host's callbacks hold every thread that the pool may have.
absl::Status CheckCallbackThreads();

}  // namespace qs::internal
