#include "bench/attach/child.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <exception>

#include "bench/support/measure.h"

namespace qs::bench {
namespace {

using Turn = std::array<uint64_t, 3>;

}  // namespace

void Line::SendBytes(const void* from, size_t size) const {
  Require(send(socket.get(), from, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size),
          "a reader's process has ended");
}

void Line::ReceiveBytes(void* into, size_t size) const {
  Require(recv(socket.get(), into, size, MSG_WAITALL) == static_cast<ssize_t>(size),
          "a reader's process has ended");
}

bool Line::HasInput() const {
  pollfd wanted = {socket.get(), POLLIN, 0};
  return poll(&wanted, 1, 0) > 0;
}

Child::Child(const std::function<void(const Line&)>& work) {
  std::array<int, 2> ends = {};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0,
          "cannot open a socket");
  line_.socket = internal::Descriptor(ends[0]);
  const Line theirs = {internal::Descriptor(ends[1])};
  pid_ = fork();
  Require(pid_ >= 0, "cannot start a process");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work(theirs);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  _exit(0);
}

Child::~Child() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

Runner Child::runner(size_t number) const {
  const Runner remote = [this, number](size_t first, size_t count) {
    line_.Send(Turn{number, first, count});
    line_.Receive<char>();
  };
  remote(0, 0);  // The child's preparations must not count as its first turn.
  return remote;
}

void ServeRunners(const Line& line, const std::vector<Runner>& runners) {
  while (true) {
    const auto [number, first, count] = line.Receive<Turn>();
    runners.at(number)(first, count);
    line.Send('.');
  }
}

}  // namespace qs::bench
