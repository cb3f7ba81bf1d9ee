// Running a program that a user has configured, without disturbing the host's process.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lib/util/retry_policy.h"

namespace qs::internal {

// Runs `command` by /bin/sh and returns its standard output, of 64 KiB at most. An error quotes its
// standard error only. On cancellation or at the deadline, its process group is killed.
absl::StatusOr<std::string> RunCommand(const std::string& command, const RetryPolicy& retry);

}  // namespace qs::internal
