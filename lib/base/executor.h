// The threads that all nodes of a process share. Each pool keeps one, so that work goes on
// while the system has none to give; the others start when needed and end when idle.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"

namespace qs::internal {

using Task = std::function<void()>;

// Separate pools, so that hosts' callbacks cannot starve the work that they wait for.
enum class Pool : uint8_t { kBackground, kCallbacks };

// Starts the threads that are kept.
absl::Status StartSharedThreads();

void RunSoon(Pool pool, Task task);

// A task of Pool::kCallbacks calls the host's code through this. While that blocks, the pool adds
// threads for the tasks behind it.
void RunHostCallback(absl::FunctionRef<void()> callback);
// ResourceExhausted while the host's callbacks hold every thread that the pool may have.
absl::Status CheckCallbackThreads();

// `task` runs on the one timer thread and must not block.
using TimerId = std::pair<Deadline::TimePoint, uint64_t>;
TimerId RunAt(Deadline deadline, Task task);
// Does not wait for a task that has started.
void CancelTimer(const TimerId& id);

// Lets callbacks use an object that may be gone when they run. Copies are the same gate.
class Gate {
 public:
  // Calls `task` unless the gate is closed.
  void Run(const Task& task) const;

  template <typename Callback>
  auto Wrap(Callback callback) const {
    return [gate = *this, callback = std::move(callback)](auto&&... arguments) {
      gate.Run([&] { callback(std::forward<decltype(arguments)>(arguments)...); });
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
class Job {
 public:
  Job(absl::Duration period, Task work) : period_(period), work_(std::move(work)) {}
  ~Job() { Stop(); }

  // Asks for a run that starts after this call. The first call starts the periodic runs.
  void Request();
  // Waits for a run in progress. None follows.
  void Stop();

 private:
  void Drain();

  const absl::Duration period_;
  const Task work_;
  Gate gate_;
  Mutex mu_;
  bool requested_ ABSL_GUARDED_BY(mu_) = false;
  bool running_ ABSL_GUARDED_BY(mu_) = false;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
  TimerId timer_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
