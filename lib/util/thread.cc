#include "lib/util/thread.h"

#include <pthread.h>

#include <utility>
#include <vector>

#include "lib/util/mutex.h"
#include "lib/util/status.h"

namespace qs::internal {

absl::Status ThreadError(const std::system_error& error) {
  return absl::ResourceExhaustedError(fmt::format(
      "cannot start a thread: {}; raise the limit on threads or on memory", error.what()));
}

absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body) {
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    return ThreadError(error);
  }
}

absl::Status StartDetachedThread(const char* name, std::function<void()> body) {
  QS_ASSIGN_OR_RETURN(std::thread thread, StartThread(name, std::move(body)));
  thread.detach();
  return absl::OkStatus();
}

absl::Status CheckSpareThreads(int count) {
  // The kernel may still count a thread just after it has been joined, and a pool may grow.
  constexpr int kMargin = 3;
  Mutex hold;
  std::vector<std::thread> threads;
  absl::Status status;
  try {
    MutexLock lock(hold);
    for (int i = 0; i < count + kMargin; ++i)
      threads.emplace_back([&hold] { MutexLock wait(hold); });
  } catch (const std::system_error& error) {
    status = ThreadError(error);
  }
  for (std::thread& thread : threads) thread.join();
  return status;
}

}  // namespace qs::internal
