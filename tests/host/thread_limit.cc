#include "tests/host/thread_limit.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <memory>
#include <new>

namespace {

constinit std::atomic<int> limit = INT_MAX;
constinit std::atomic<int> running = 0;

struct Start {
  void* (*function)(void*);
  void* argument;
};

void* RunCounted(void* raw) {
  const std::unique_ptr<Start> start(static_cast<Start*>(raw));
  void* const result = start->function(start->argument);
  --running;
  return result;
}

}  // namespace

// Takes the place of the C library's, for every library in the process.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*function)(void*), void* argument) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  const int error = ++running > limit ? EAGAIN
                                      : real(thread, attributes, RunCounted,
                                             new (std::nothrow) Start{function, argument});
  if (error != 0) --running;
  return error;
}

void qs::test::LimitThreads(int most) { limit = most; }
