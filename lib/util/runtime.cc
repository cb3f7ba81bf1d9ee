#include "lib/util/runtime.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "lib/util/mutex.h"
#include "lib/util/shared_threads.h"
#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kIdleLife = absl::Seconds(10);
constexpr absl::Duration kBacklogCheckPeriod = absl::Milliseconds(5);
constexpr size_t kMaxCallbackThreads = 1024;

class ThreadPool {
 public:
  // The pool grows beyond `usual_threads` only while host callbacks block. If it has never had a
  // thread and cannot start one, its tasks go to `fallback`.
  ThreadPool(const char* name, size_t usual_threads, size_t max_threads,
             ThreadPool* fallback = nullptr)
      : name_(name),
        usual_threads_(usual_threads),
        max_threads_(max_threads),
        fallback_(fallback) {}

  absl::Status Start() {
    MutexLock lock(mu_);
    return threads_ > 0 ? absl::OkStatus() : AddThread();
  }

  void Post(Task task) {
    std::shared_ptr<CondVar> sleeper;
    {
      MutexLock lock(mu_);
      const bool unattended =
          tasks_.size() >= idle_ && (threads_ >= usual_threads_ || !AddThread().ok());
      if (threads_ == 0 && fallback_ != nullptr) return fallback_->Post(std::move(task));
      tasks_.push_back(std::move(task));
      if (unattended) WatchBacklog();
      if (sleepers_.empty()) return;
      // Wakes the thread that worked last. If they took turns, a task now and then would keep all
      // of them from ever being idle for long enough to end.
      sleeper = std::move(sleepers_.back());
      sleepers_.pop_back();
    }
    sleeper->NotifyOne();
  }

  void RunHostCallback(absl::FunctionRef<void()> callback) {
    ++in_callbacks_;
    callback();
    --in_callbacks_;
  }
  size_t in_callbacks() const { return in_callbacks_; }

 private:
  absl::Status AddThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    QS_RETURN_IF_ERROR(StartDetachedThread(name_, [this] { Work(); }));
    ++threads_;
    return absl::OkStatus();
  }

  void WatchBacklog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (std::exchange(watching_, true)) return;
    Runtime::System().RunAt(Deadline::After(kBacklogCheckPeriod), [this, taken_before = taken_] {
      MutexLock lock(mu_);
      // Threads that get through their tasks quickly are busy, not blocked, and more would not
      // help. Otherwise the pool grows geometrically, since the waiting tasks may block as well.
      const bool blocked = taken_ - taken_before <= threads_;
      const size_t limit =
          std::min(max_threads_, usual_threads_ + (blocked ? 2 * in_callbacks() : 0));
      for (size_t spare = idle_; spare < tasks_.size() && threads_ < limit; ++spare) {
        if (!AddThread().ok()) break;
      }
      watching_ = false;
      if (!tasks_.empty()) WatchBacklog();
    });
  }

  void Work() {
    const auto posted = std::make_shared<CondVar>();
    while (const Task task = Take(posted)) task();
  }

  // Waits for a task. Returns null if the thread should end instead.
  Task Take(const std::shared_ptr<CondVar>& posted) {
    MutexLock lock(mu_);
    const Deadline deadline = Deadline::After(kIdleLife);
    while (tasks_.empty()) {
      const bool expired = deadline.passed();
      if (idle_ >= usual_threads_ || (threads_ > 1 && expired)) {
        --threads_;
        return nullptr;
      }
      ++idle_;
      sleepers_.push_back(posted);
      posted->Wait(mu_, expired ? Deadline::Never() : deadline);
      std::erase(sleepers_, posted);
      --idle_;
    }
    ++taken_;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  const char* const name_;
  const size_t usual_threads_;
  const size_t max_threads_;
  ThreadPool* const fallback_;
  std::atomic<size_t> in_callbacks_ = 0;
  Mutex mu_;
  // One for each idle thread that has yet to be woken, in the order in which they fell idle.
  std::vector<std::shared_ptr<CondVar>> sleepers_ ABSL_GUARDED_BY(mu_);
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  size_t threads_ ABSL_GUARDED_BY(mu_) = 0;
  size_t idle_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t taken_ ABSL_GUARDED_BY(mu_) = 0;
  bool watching_ ABSL_GUARDED_BY(mu_) = false;
};

ThreadPool& PoolOf(Pool pool) {
  static auto* const background = new ThreadPool("qs-background", 64, 64);
  static auto* const callbacks = new ThreadPool("qs-callback", 8, kMaxCallbackThreads, background);
  return pool == Pool::kBackground ? *background : *callbacks;
}

ThreadPool& StoragePool() {
  static auto* const pool = new ThreadPool("qs-storage", kStorageThreads, kStorageThreads);
  return *pool;
}

class Timers {
 public:
  static Timers& Instance() {
    static auto* const timers = new Timers;
    return *timers;
  }

  absl::Status Start() {
    MutexLock lock(mu_);
    return StartLocked();
  }

  TimerId Add(Deadline deadline, Task task) {
    MutexLock lock(mu_);
    const TimerId id(deadline.time(), ++count_);
    timers_.emplace(id, std::pair(deadline, std::move(task)));
    StartLocked().IgnoreError();  // No call of the public API gets here without the thread.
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

  absl::Status StartLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (running_) return absl::OkStatus();
    QS_RETURN_IF_ERROR(StartDetachedThread("qs-timer", [this] {
      while (true) TakeDue()();
    }));
    running_ = true;
    return absl::OkStatus();
  }

  Task TakeDue() {
    MutexLock lock(mu_);
    while (timers_.empty() || !timers_.begin()->second.first.passed()) {
      if (wake_.passed()) {
        wake_ = timers_.empty() ? Deadline::Never() : timers_.begin()->second.first;
      }
      earlier_.Wait(mu_, wake_);
    }
    return std::move(timers_.extract(timers_.begin()).mapped().second);
  }

  Mutex mu_;
  CondVar earlier_;
  Map timers_ ABSL_GUARDED_BY(mu_);
  Deadline wake_ ABSL_GUARDED_BY(mu_) = Deadline::Now();  // No timer is due before it.
  uint64_t count_ ABSL_GUARDED_BY(mu_) = 0;
  bool running_ ABSL_GUARDED_BY(mu_) = false;
};

absl::Duration ReadClock(clockid_t id) {
  timespec now{};
  clock_gettime(id, &now);
  return absl::DurationFromTimespec(now);
}

}  // namespace

Runtime& Runtime::System() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

absl::Time Runtime::Wall() const { return absl::UnixEpoch() + ReadClock(CLOCK_REALTIME); }
absl::Duration Runtime::Uptime() const { return ReadClock(CLOCK_BOOTTIME); }

uint64_t Runtime::RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

absl::Status StartSharedThreads() {
  QS_RETURN_IF_ERROR(Timers::Instance().Start());
  return PoolOf(Pool::kBackground).Start();
}

absl::Status StartStoragePool() { return StoragePool().Start(); }
void RunStorageJob(Task job) { StoragePool().Post(std::move(job)); }

void Runtime::RunSoon(Pool pool, Task task) { PoolOf(pool).Post(std::move(task)); }

void RunHostCallback(absl::FunctionRef<void()> callback) {
  PoolOf(Pool::kCallbacks).RunHostCallback(callback);
}

absl::Status CheckCallbackThreads() {
  if (PoolOf(Pool::kCallbacks).in_callbacks() < kMaxCallbackThreads) return absl::OkStatus();
  return absl::ResourceExhaustedError(fmt::format(
      "{} GetAsync callbacks are blocked, and each holds a thread", kMaxCallbackThreads));
}

TimerId Runtime::RunAt(Deadline deadline, Task task) {
  return Timers::Instance().Add(deadline, std::move(task));
}

void Runtime::CancelTimer(const TimerId& id) { Timers::Instance().Cancel(id); }

}  // namespace qs::internal
