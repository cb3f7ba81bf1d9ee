#include "lib/base/executor.h"

#include <pthread.h>

#include <deque>
#include <map>
#include <system_error>
#include <thread>

namespace qs::internal {
namespace {

constexpr absl::Duration kIdleLife = absl::Seconds(10);

// False if the system has no thread to give. The work then waits for the next attempt.
bool StartThread(const char* name, Task body) {
  try {
    std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    }).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

class ThreadPool {
 public:
  ThreadPool(const char* name, size_t max_threads) : name_(name), max_threads_(max_threads) {}

  void Post(Task task) {
    {
      MutexLock lock(mu_);
      tasks_.push_back(std::move(task));
      Grow();
    }
    posted_.NotifyOne();
  }

 private:
  void Grow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (tasks_.size() <= idle_ || threads_ == max_threads_) return;
    if (StartThread(name_, [this] { Work(); })) {
      ++threads_;
    } else if (threads_ == 0) {
      RunAt(Deadline::After(absl::Milliseconds(100)), [this] {
        MutexLock lock(mu_);
        Grow();
      });
    }
  }

  void Work() {
    while (const Task task = Take()) task();
  }

  Task Take() {
    MutexLock lock(mu_);
    const Deadline deadline = Deadline::After(kIdleLife);
    ++idle_;
    while (tasks_.empty() && posted_.Wait(mu_, deadline)) {
    }
    --idle_;
    if (tasks_.empty()) {
      --threads_;
      return nullptr;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  const char* const name_;
  const size_t max_threads_;
  Mutex mu_;
  CondVar posted_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  size_t threads_ ABSL_GUARDED_BY(mu_) = 0;
  size_t idle_ ABSL_GUARDED_BY(mu_) = 0;
};

class Timers {
 public:
  static Timers& Instance() {
    static auto* const timers = new Timers;
    return *timers;
  }

  TimerId Add(Deadline deadline, Task task) {
    MutexLock lock(mu_);
    const TimerId id(deadline.time(), ++count_);
    timers_.emplace(id, std::pair(deadline, std::move(task)));
    if (!running_) running_ = StartThread("qs-timer", [this] { Work(); });
    // Most timers are cancelled long before they are due, and cost no wake-up.
    if (deadline < wake_) {
      wake_ = deadline;
      earlier_.NotifyOne();
    }
    return id;
  }

  void Cancel(const TimerId& id) {
    Map::node_type removed;  // Destroyed outside the lock.
    MutexLock lock(mu_);
    removed = timers_.extract(id);
  }

 private:
  using Map = std::map<TimerId, std::pair<Deadline, Task>>;

  void Work() {
    while (const Task task = TakeDue()) task();
  }

  Task TakeDue() {
    MutexLock lock(mu_);
    const Deadline idle_end = Deadline::After(kIdleLife);
    while (timers_.empty() ? !idle_end.passed() : !timers_.begin()->second.first.passed()) {
      if (wake_.passed()) wake_ = timers_.empty() ? idle_end : timers_.begin()->second.first;
      earlier_.Wait(mu_, wake_);
    }
    running_ = !timers_.empty();
    return running_ ? std::move(timers_.extract(timers_.begin()).mapped().second) : nullptr;
  }

  Mutex mu_;
  CondVar earlier_;
  Map timers_ ABSL_GUARDED_BY(mu_);
  Deadline wake_ ABSL_GUARDED_BY(mu_) = Deadline::Now();  // No timer is due before it.
  uint64_t count_ ABSL_GUARDED_BY(mu_) = 0;
  bool running_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

void RunSoon(Pool pool, Task task) {
  static auto* const background = new ThreadPool("qs-background", 64);
  static auto* const callbacks = new ThreadPool("qs-callback", 8);
  (pool == Pool::kBackground ? background : callbacks)->Post(std::move(task));
}

TimerId RunAt(Deadline deadline, Task task) {
  return Timers::Instance().Add(deadline, std::move(task));
}

void CancelTimer(const TimerId& id) { Timers::Instance().Cancel(id); }

void Gate::Run(const Task& task) const {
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

void Gate::Close() {
  State& state = *state_;
  MutexLock lock(state.mu);
  state.closed = true;
  while (state.running > 0) state.idle.Wait(state.mu);
}

void Job::Request() {
  MutexLock lock(mu_);
  requested_ = true;
  if (running_ || stopped_) return;
  running_ = true;
  CancelTimer(timer_);
  RunSoon(Pool::kBackground, gate_.Wrap([this] { Drain(); }));
}

void Job::Drain() {
  while (true) {
    {
      MutexLock lock(mu_);
      if (stopped_) return;
      if (!std::exchange(requested_, false)) {
        running_ = false;
        timer_ = RunAt(Deadline::After(period_), gate_.Wrap([this] { Request(); }));
        return;
      }
    }
    work_();
  }
}

void Job::Stop() {
  {
    MutexLock lock(mu_);
    stopped_ = true;
    CancelTimer(timer_);
  }
  gate_.Close();
}

}  // namespace qs::internal
