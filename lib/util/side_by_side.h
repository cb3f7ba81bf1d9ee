// Doing two things at once.
#pragma once

#include <atomic>
#include <memory>

#include "absl/functional/function_ref.h"
#include "lib/util/latch.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Runs `other` on the background pool while this thread runs `own`, and returns when both are done.
// If the pool has not begun by then, this thread runs `other` too, so a full pool cannot deadlock.
inline void RunSideBySide(Runtime& runtime, absl::FunctionRef<void()> other,
                          absl::FunctionRef<void()> own) {
  const auto claimed = std::make_shared<std::atomic<bool>>(false);
  Latch done;
  const auto run = [claimed, done, other] {
    if (claimed->exchange(true)) return;
    other();
    done.Open();
  };
  runtime.RunSoon(Pool::kBackground, run);
  own();
  run();
  done.Wait(Deadline::Never());
}

}  // namespace qs::internal
