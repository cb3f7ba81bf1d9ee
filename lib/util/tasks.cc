#include "lib/util/tasks.h"
#include "lib/util/check.h"

namespace qs::internal {

void CallbackGuard::Run(const Task& task) const {
  State& state = *state_;
  {
    MutexLock lock(state.mu);
    if (state.closed) return;
    ++state.running;
  }
  task();
  MutexLock lock(state.mu);
  if (--state.running == 0) state.idle.NotifyAll();
}

void CallbackGuard::Close() {
  State& state = *state_;
  MutexLock lock(state.mu);
  state.closed = true;
  while (state.running > 0) state.idle.Wait(state.mu);
}

void PeriodicTask::Request() {
  MutexLock lock(mu_);
  requested_ = true;
  if (running_ || stopped_) return;
  running_ = true;
  runtime_.CancelTimer(timer_);
  runtime_.RunSoon(Pool::kBackground, guard_.Wrap([this] { Drain(); }));
}

void PeriodicTask::Drain() {
  while (true) {
    {
      MutexLock lock(mu_);
      QS_DCHECK(running_);
      if (stopped_) return;
      if (!std::exchange(requested_, false)) {
        running_ = false;
        timer_ = runtime_.RunAt(Deadline::After(period_), guard_.Wrap([this] { Request(); }));
        return;
      }
    }
    work_();
  }
}

void PeriodicTask::Stop() {
  {
    MutexLock lock(mu_);
    // A closed node may outlive its runtime, so only the first call may use that.
    if (!std::exchange(stopped_, true)) runtime_.CancelTimer(timer_);
  }
  guard_.Close();
}

}  // namespace qs::internal
