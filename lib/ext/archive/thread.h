// Starting a thread in a process that may have none to spare.
#pragma once

#include <pthread.h>

#include <system_error>
#include <thread>
#include <utility>

#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {

inline absl::StatusOr<std::thread> StartArchiveThread(const char* name, Task body) {
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    return absl::UnavailableError(fmt::format("cannot start a thread: {}", error.what()));
  }
}

}  // namespace qs::internal
