// Servers in processes of their own, and what a process costs.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace qs::bench {

// A port on loopback that was free a moment ago.
int FreePort();

struct Usage {
  double cpu_seconds = 0;
  uint64_t resident_bytes = 0;
  uint64_t peak_resident_bytes = 0;
  uint64_t open_files = 0;

  static Usage Of(pid_t pid);
};

// Waits until a process has done its flushes and compactions, so that they disturb nothing else.
void AwaitIdle(pid_t pid = getpid());

// It is killed when destroyed, and when the thread that started it ends.
class Process {
 public:
  // Looks for the program on the PATH. Its output is appended to `log`.
  Process(const std::vector<std::string>& command, const std::filesystem::path& log);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { Stop(SIGKILL); }

  // Throws, with the process's output, if it has ended.
  void RequireRunning();
  // Waits for its end, and returns its exit code, or -1 if a signal ended it.
  int Wait();
  // Waits for its end.
  void Stop(int signal);
  pid_t pid() const { return pid_; }

 private:
  std::string program_;
  std::filesystem::path log_;
  pid_t pid_ = 0;
};

}  // namespace qs::bench
