// Standing streams to one server, between their requests. Starting a call costs both ends more than
// a small request does, so a request that comes soon after another goes on the same stream.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "lib/util/mutex.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// A stream carries one request at a time, so that none waits for another and each can be cancelled
// alone. `Stream` has Cancel(), and usable(), which says that it may carry another. Thread-safe.
template <typename Stream>
class StreamPool {
 public:
  explicit StreamPool(absl::Duration longest_idle) { state_->longest_idle = longest_idle; }
  StreamPool(const StreamPool&) = delete;
  StreamPool& operator=(const StreamPool&) = delete;
  ~StreamPool() { Clear(); }

  // The one that was used last, or null.
  std::shared_ptr<Stream> Take() {
    while (true) {
      std::unique_ptr<Idle> idle;
      {
        MutexLock lock(state_->mu);
        if (state_->idle.empty()) return nullptr;
        idle = std::move(state_->idle.back());
        state_->idle.pop_back();
      }
      if (!idle->until.passed() && idle->stream->usable()) return std::move(idle->stream);
    }
  }

  void PutBack(std::shared_ptr<Stream> stream) {
    auto idle = std::make_unique<Idle>(std::move(stream), Deadline::After(state_->longest_idle));
    MutexLock lock(state_->mu);
    state_->idle.push_back(std::move(idle));
    CloseIdleLater(state_);
  }

  void Clear() {
    IdleList cleared;  // Cancelled outside the lock.
    MutexLock lock(state_->mu);
    cleared.swap(state_->idle);
  }

 private:
  struct Idle {
    Idle(std::shared_ptr<Stream> kept, Deadline end) : stream(std::move(kept)), until(end) {}
    ~Idle() {
      if (stream != nullptr) stream->Cancel();
    }
    std::shared_ptr<Stream> stream;
    Deadline until;
  };
  using IdleList = std::deque<std::unique_ptr<Idle>>;
  struct State {
    absl::Duration longest_idle;
    Mutex mu;
    IdleList idle ABSL_GUARDED_BY(mu);  // The one that was used last is at the back.
    bool timer_set ABSL_GUARDED_BY(mu) = false;
  };

  static void CloseIdleLater(const std::shared_ptr<State>& state)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(state->mu) {
    if (std::exchange(state->timer_set, true)) return;
    Runtime::System().RunAt(Deadline::After(4 * state->longest_idle),
                            [weak = std::weak_ptr(state)] { CloseIdle(weak.lock()); });
  }

  static void CloseIdle(const std::shared_ptr<State>& state) {
    if (state == nullptr) return;
    IdleList expired;
    MutexLock lock(state->mu);
    for (; !state->idle.empty() && state->idle.front()->until.passed(); state->idle.pop_front()) {
      expired.push_back(std::move(state->idle.front()));
    }
    state->timer_set = false;
    if (!state->idle.empty()) CloseIdleLater(state);
  }

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Remembers for a while that a server is too old for a method. It may be upgraded. Thread-safe.
class MissingMethod {
 public:
  void Note() {
    MutexLock lock(mu_);
    until_ = Deadline::After(absl::Minutes(1));
  }
  bool missing() const {
    MutexLock lock(mu_);
    return !until_.passed();
  }

 private:
  mutable Mutex mu_;
  Deadline until_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

}  // namespace qs::internal
