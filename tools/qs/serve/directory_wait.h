// Waiting for the process that this one is to succeed.
#pragma once

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "serve/resolve.h"

namespace qs::program {

// Returns once no other process has any of the databases' directories open, or `stop` is notified.
// Fails after the setting lock-timeout, and does nothing without it.
absl::Status AwaitDirectories(const ResolvedSettings& resolved, const absl::Notification& stop);

}  // namespace qs::program
