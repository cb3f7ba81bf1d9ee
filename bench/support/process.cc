#include "bench/support/process.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <chrono>
#include <ctime>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <thread>
#include <utility>

#include "bench/support/measure.h"
#include "fmt/core.h"

namespace qs::bench {

int FreePort() {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const bool bound = bind(fd, generic, size) == 0 && getsockname(fd, generic, &size) == 0;
  close(fd);
  Require(bound, "cannot bind a port on loopback");
  return ntohs(address.sin_port);
}

Usage Usage::Of(pid_t pid) {
  clockid_t clock = 0;
  timespec cpu = {};
  Require(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &cpu) == 0,
          fmt::format("process {} has ended", pid));
  const std::filesystem::path dir = fmt::format("/proc/{}", pid);
  const std::filesystem::directory_iterator files(dir / "fd");
  return {.cpu_seconds = absl::ToDoubleSeconds(absl::DurationFromTimespec(cpu)),
          .resident_bytes = KernelFigureBytes(dir / "status", "VmRSS"),
          .peak_resident_bytes = KernelFigureBytes(dir / "status", "VmHWM"),
          .open_files = static_cast<uint64_t>(std::distance(begin(files), end(files)))};
}

void AwaitIdle(pid_t pid) {
  constexpr int kQuietSeconds = 3;  // qs flushes after two.
  constexpr double kIdleShare = 0.05;
  for (int quiet = 0; quiet < kQuietSeconds;) {
    const double before = Usage::Of(pid).cpu_seconds;
    std::this_thread::sleep_for(std::chrono::seconds(1));
    quiet = Usage::Of(pid).cpu_seconds - before < kIdleShare ? quiet + 1 : 0;
  }
}

Process::Process(const std::vector<std::string>& command, const std::filesystem::path& log)
    : program_(command.front()), log_(log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  const int output = open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  Require(output >= 0, "cannot write " + log.string());
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execvp(arguments[0], arguments.data());
    _exit(1);
  }
  close(output);
  Require(pid_ > 0, "cannot start " + program_);
}

void Process::RequireRunning() {
  if (pid_ > 0 && waitpid(pid_, nullptr, WNOHANG) == 0) return;
  pid_ = 0;
  std::ifstream log(log_);
  throw std::runtime_error(fmt::format("{} has ended, or is not on the PATH\n{}", program_,
                                       std::string(std::istreambuf_iterator<char>(log), {})));
}

int Process::Wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void Process::Stop(int signal) {
  if (pid_ <= 0) return;
  kill(pid_, signal);
  waitpid(pid_, nullptr, 0);
  pid_ = 0;
}

}  // namespace qs::bench
