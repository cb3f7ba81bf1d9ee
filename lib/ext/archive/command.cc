#include "lib/ext/archive/command.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <system_error>

#include "absl/strings/ascii.h"
#include "lib/util/files.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr uint64_t kMaxOutputBytes = uint64_t{64} << 10;

absl::StatusOr<pid_t> Spawn(std::string command, const File& out, const File& errors) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, out.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, errors.descriptor(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 34
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
#endif

  // The command must not inherit the signals that the host blocks or ignores.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> arguments = {shell.data(), flag.data(), command.data(), nullptr};
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, shell.c_str(), &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error == 0) return pid;
  return absl::UnavailableError("cannot start it: " + std::generic_category().message(error));
}

bool Overflows(const File& file) { return file.Info().value_or(FileInfo()).size > kMaxOutputBytes; }

}  // namespace

absl::StatusOr<std::string> RunCommand(const std::string& command, const RetryPolicy& retry) {
  // Files and not pipes, which a daemon that the command leaves behind would hold open.
  QS_ASSIGN_OR_RETURN(const File out, File::InMemory());
  QS_ASSIGN_OR_RETURN(const File errors, File::InMemory());
  QS_ASSIGN_OR_RETURN(const pid_t pid, Spawn(command, out, errors));

  // If the host reaps children itself this fails, and the output alone tells how it went.
  int outcome = 0;
  while (waitpid(pid, &outcome, WNOHANG) == 0) {
    const bool cancelled = !retry.cancellation.SleepUntil(Deadline::After(absl::Milliseconds(10)));
    const bool overflows = Overflows(out) || Overflows(errors);
    if (!cancelled && !overflows && !retry.deadline.passed()) continue;
    kill(-pid, SIGKILL);
    while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
    }
    if (cancelled) return absl::CancelledError("it was given up");
    return absl::UnavailableError(overflows ? "it prints too much" : "it did not end in time");
  }
  if (outcome == 0) return out.Read(0, kMaxOutputBytes);
  std::string error_text = errors.Read(0, kMaxOutputBytes).value_or("");
  absl::StripAsciiWhitespace(&error_text);
  return absl::FailedPreconditionError(
      WIFEXITED(outcome)
          ? fmt::format("it exited with {}: {}", WEXITSTATUS(outcome), Quote(error_text))
          : fmt::format("signal {} killed it", WTERMSIG(outcome)));
}

}  // namespace qs::internal
