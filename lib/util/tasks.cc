#include "lib/util/tasks.h"

#include <deque>

#include "lib/util/check.h"

namespace qs::internal {
namespace {

// An idle node has about ten periodic tasks, and most of their runs find nothing to do. To spare
// the host a wake-up for each, periods that are multiples of this end on ticks that all share.
constexpr absl::Duration kTick = absl::Milliseconds(500);

// The last tick within `period` from now. Whole seconds end on every other tick, so that they too
// fall together.
Deadline TickWithin(absl::Duration period) {
  const absl::Duration step = period % (2 * kTick) == absl::ZeroDuration() ? 2 * kTick : kTick;
  return Deadline::After(period -
                         absl::FromChrono(Deadline::Now().time().time_since_epoch()) % step);
}

// Runs the tasks of one tick in turn on one background thread.
class TickQueue {
 public:
  static TickQueue& Instance() {
    static auto* const queue = new TickQueue;
    return *queue;
  }

  // Call it on the timer thread.
  void Add(Task task) {
    MutexLock lock(mu_);
    tasks_.push_back(std::move(task));
    // This timer comes after the others that are due, so their tasks are in the queue by then.
    if (!std::exchange(starting_, true)) runtime_.RunAt(Deadline::Now(), [this] { Start(); });
  }

 private:
  // Tasks that are still waiting after this long are behind a slow one, and each gets a thread.
  static constexpr absl::Duration kLongestWait = absl::Milliseconds(100);

  void Start() {
    {
      MutexLock lock(mu_);
      starting_ = false;
    }
    runtime_.RunSoon(Pool::kBackground, [this] {
      while (const Task task = Take()) task();
    });
    runtime_.RunAt(Deadline::After(kLongestWait), [this] {
      while (Task task = Take()) runtime_.RunSoon(Pool::kBackground, std::move(task));
    });
  }

  // Null if there is none.
  Task Take() {
    MutexLock lock(mu_);
    if (tasks_.empty()) return nullptr;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  Runtime& runtime_ = Runtime::System();
  Mutex mu_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  bool starting_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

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
  const auto on_tick = [this] {
    {
      MutexLock lock(mu_);
      if (running_ || stopped_) return;
      requested_ = running_ = true;
      runtime_.CancelTimer(timer_);  // A requested run may have set another since the tick.
    }
    Drain();
  };
  // A test's runtime must see every timer and task, so only the real one has ticks.
  const bool ticks = &runtime_ == &Runtime::System() && period_ >= kTick &&
                     period_ % kTick == absl::ZeroDuration();
  while (true) {
    {
      MutexLock lock(mu_);
      QS_DCHECK(running_);
      if (stopped_) return;
      if (!std::exchange(requested_, false)) {
        running_ = false;
        if (ticks) {
          timer_ = runtime_.RunAt(TickWithin(period_), [task = guard_.Wrap(on_tick)] {
            TickQueue::Instance().Add(task);
          });
        } else {
          timer_ = runtime_.RunAt(Deadline::After(period_), guard_.Wrap([this] { Request(); }));
        }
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
