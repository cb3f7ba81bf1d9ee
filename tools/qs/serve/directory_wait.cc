// The library can wait for a directory too (NodeOptions::lock_timeout), but qs serve cannot rely on
// that. A signal must end the wait, and the admin listener must be bound after the old process has
// left but before the databases are opened, since opening them can be slow.
#include "serve/directory_wait.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <string>

#include "fmt/core.h"
#include "util/descriptor.h"
#include "util/log.h"

namespace qs::program {
namespace {

// A node holds a flock on its directory. Any other trouble is for the opening to report.
bool IsInUse(const std::string& dir) {
  const Descriptor folder(open(dir.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return folder.is_open() && flock(folder.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

absl::Status AwaitDirectories(const ResolvedSettings& resolved, const absl::Notification& stop) {
  using Clock = std::chrono::steady_clock;
  const absl::Duration timeout = resolved.process.lock_timeout;
  if (timeout == absl::ZeroDuration()) return absl::OkStatus();
  const Clock::time_point deadline = Clock::now() + absl::ToChronoMilliseconds(timeout);
  for (const auto& [name, settings] : resolved.databases) {
    if (!IsInUse(settings.dir)) continue;
    Log(LogLevel::kInfo,
        fmt::format("{}: waiting for another process to leave {}", name, settings.dir));
    while (IsInUse(settings.dir)) {
      if (stop.WaitForNotificationWithTimeout(absl::Milliseconds(5))) return absl::OkStatus();
      if (Clock::now() < deadline) continue;
      return absl::FailedPreconditionError(
          fmt::format("database {}: {} is still in use after the lock-timeout of {}", name,
                      settings.dir, absl::FormatDuration(timeout)));
    }
  }
  return absl::OkStatus();
}

}  // namespace qs::program
