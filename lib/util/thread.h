// Starting threads in a process that may have none to spare.
#pragma once

#include <functional>
#include <system_error>

#include <thread>
#include "absl/status/statusor.h"

namespace qs::internal {

// Turns the exception that std::thread throws into ResourceExhausted.
absl::Status ThreadError(const std::system_error& error);

// `name` must be a literal of at most 15 characters.
absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body);
absl::Status StartDetachedThread(const char* name, std::function<void()> body);

// Checks that `count` more threads can run at once. RocksDB and gRPC abort or hang when they cannot
// start one, so ask before a call that makes them try.
absl::Status CheckSpareThreads(int count);

}  // namespace qs::internal
