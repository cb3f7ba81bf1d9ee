#include "util/shell.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "util/io.h"
#include "util/status.h"

namespace qs::program {

absl::Status RunInShell(std::string command, std::string variable) {
  const std::string assignment = variable.substr(0, variable.find('=') + 1);
  std::vector<char*> environment = {variable.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with(assignment)) environment.push_back(*entry);
  }
  environment.push_back(nullptr);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::vector<char*> arguments = {shell.data(), flag.data(), command.data(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&actions] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  errno =
      posix_spawn(&child, shell.c_str(), &actions, nullptr, arguments.data(), environment.data());
  if (errno != 0) return SystemError("cannot start " + shell);

  // A blocking wait would miss a signal that another thread took.
  int status = 0;
  bool told = false;
  for (pid_t ended = 0; (ended = waitpid(child, &status, WNOHANG)) != child;) {
    if (ended < 0) return SystemError("cannot wait for the command");
    if (!CheckInterrupt().ok() && !std::exchange(told, true)) kill(child, SIGTERM);
    absl::SleepFor(absl::Milliseconds(5));
  }
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return absl::OkStatus();
  return absl::UnknownError(
      WIFEXITED(status) ? fmt::format("the command exited with {}", WEXITSTATUS(status))
                        : fmt::format("the command was ended by signal {}", WTERMSIG(status)));
}

}  // namespace qs::program
