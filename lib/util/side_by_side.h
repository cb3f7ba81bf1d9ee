// Doing a few things on two threads.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "lib/util/latch.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Calls `task` for each number below `count`, which is not 0, and returns when all are done. This
// thread and one of the background pool take the numbers in turn, so a full pool cannot deadlock.
inline void RunSideBySide(Runtime& runtime, size_t count, absl::FunctionRef<void(size_t)> task) {
  struct Progress {
    std::atomic<size_t> begun = 0;
    std::atomic<size_t> ended = 0;
    Latch done;
  };
  const auto progress = std::make_shared<Progress>();
  const auto run = [progress, count, task] {
    for (size_t number = 0; (number = progress->begun++) < count;) {
      task(number);
      if (++progress->ended == count) progress->done.Open();
    }
  };
  runtime.RunSoon(Pool::kBackground, run);
  run();
  progress->done.Wait(Deadline::Never());
}

}  // namespace qs::internal
