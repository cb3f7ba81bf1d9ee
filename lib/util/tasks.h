// Background tasks that can be stopped safely before their owner is destroyed.
#pragma once

#include <memory>
#include <utility>

#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Lets callbacks use an object that may be gone when they run. Copies share one guard.
class CallbackGuard {
 public:
  // Calls `task` unless the guard is closed.
  void Run(const Task& task) const;

  template <typename Callback>
  auto Wrap(Callback callback) const {
    return [guard = *this, callback = std::move(callback)](auto&&... arguments) {
      guard.Run([&] { callback(std::forward<decltype(arguments)>(arguments)...); });
    };
  }

  // Waits for the calls in progress.
  void Close();

 private:
  struct State {
    Mutex mu;
    CondVar idle;
    int running ABSL_GUARDED_BY(mu) = 0;
    bool closed ABSL_GUARDED_BY(mu) = false;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Background work that runs periodically and on request, one run at a time.
class PeriodicTask {
 public:
  PeriodicTask(Runtime& runtime, absl::Duration period, Task work)
      : runtime_(runtime), period_(period), work_(std::move(work)) {}
  ~PeriodicTask() { Stop(); }

  // Asks for a run that starts after this call. The first call starts the periodic runs.
  void Request();
  // Waits for a run in progress. None follows.
  void Stop();

 private:
  void Drain();

  Runtime& runtime_;
  const absl::Duration period_;
  const Task work_;
  CallbackGuard guard_;
  Mutex mu_;
  bool requested_ ABSL_GUARDED_BY(mu_) = false;
  bool running_ ABSL_GUARDED_BY(mu_) = false;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
  TimerId timer_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
