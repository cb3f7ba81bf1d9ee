// The coroutines in which the server's methods are written. A call that waits is a suspended
// coroutine, which takes memory but no thread.
//
// GCC 12 miscompiles some temporaries in a co_await expression, and co_await in a condition. So
// give a lambda a name before awaiting a call that takes it, and await in a statement of its own.
#pragma once

#include <coroutine>
#include <exception>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "lib/util/status.h"

#define QS_CO_RETURN_IF_ERROR(expression)     \
  do {                                        \
    absl::Status qs_status = (expression);    \
    if (!qs_status.ok()) co_return qs_status; \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define QS_CO_ASSIGN_OR_RETURN(target, ...)                                                \
  auto QS_JOIN(qs_result, __LINE__) = (__VA_ARGS__);                                       \
  if (!QS_JOIN(qs_result, __LINE__).ok()) co_return QS_JOIN(qs_result, __LINE__).status(); \
  target = *std::move(QS_JOIN(qs_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace qs::internal {

// A function that may suspend, and ends with a status. It starts when it is awaited.
class [[nodiscard]] Coroutine {
 public:
  struct promise_type {
    struct ResumeCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> ended) noexcept {
        return ended.promise().caller;
      }
    };

    Coroutine get_return_object() {
      return Coroutine(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    std::suspend_always initial_suspend() { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void return_value(absl::Status result) { status = std::move(result); }
    void unhandled_exception() { std::terminate(); }

    absl::Status status;
    std::coroutine_handle<> caller;
  };

  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() const { return false; }
  std::coroutine_handle<> await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  absl::Status await_resume() { return std::move(handle_.promise().status); }

 private:
  explicit Coroutine(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// A coroutine that starts at once and frees itself.
struct Detached {
  struct promise_type {
    Detached get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

// Starts `coroutine` from ordinary code, and calls `done` when it has ended.
// NOLINTNEXTLINE(performance-unnecessary-value-param): the arguments outlive the caller.
inline Detached Spawn(Coroutine coroutine, std::function<void(absl::Status)> done) {
  absl::Status status = co_await std::move(coroutine);
  done(std::move(status));
}

}  // namespace qs::internal
