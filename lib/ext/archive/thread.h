#pragma once

#include <utility>

#include "lib/util/tasks.h"
#include "lib/util/thread.h"

namespace qs::internal {

// As StartThread, but a failure is Unavailable, which the archive's callers retry.
inline absl::StatusOr<std::thread> StartArchiveThread(const char* name, Task body) {
  absl::StatusOr<std::thread> thread = StartThread(name, std::move(body));
  return thread.ok() ? std::move(thread) : absl::UnavailableError(thread.status().message());
}

}  // namespace qs::internal
