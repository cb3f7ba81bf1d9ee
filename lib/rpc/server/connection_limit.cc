#include "lib/rpc/server/connection_limit.h"

#include <fmt/core.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "lib/util/descriptor.h"

namespace qs::internal {
namespace {

// Zero unless `fd` is a socket.
ino_t SocketInode(int fd) {
  struct stat info {};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

// Zero for a unix socket.
uint16_t PeerPort(int socket) {
  sockaddr_in6 peer{};  // Both families have the port in the same place.
  socklen_t size = sizeof(peer);
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return 0;
  return peer.sin6_family == AF_UNIX ? 0 : ntohs(peer.sin6_port);
}

}  // namespace

struct ConnectionLimit::Process {
  // Never destroyed, since a host's global server may outlive it otherwise.
  static Process& Get() {
    static auto* const process = new Process;
    return *process;
  }

  // Whether `most` sockets are open. Closed ones are looked for only if the count says so.
  bool Holds(size_t most, bool with_grpc) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    if (Total(with_grpc) < most) return false;
    for (ConnectionLimit* limit : limits) limit->ForgetClosed();
    return Total(with_grpc) >= most;
  }

  size_t Total(bool with_grpc) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    size_t total = 0;
    for (const ConnectionLimit* limit : limits) {
      if (with_grpc || limit->use_ != Use::kGrpc) total += limit->sockets_.size();
    }
    return total;
  }

  Mutex mu;
  std::set<ConnectionLimit*> limits ABSL_GUARDED_BY(mu);  // All but those for probes.
};

ConnectionLimit::ConnectionLimit(size_t max_connections, Use use)
    : max_connections_(max_connections), use_(use) {
  Process& process = Process::Get();
  MutexLock lock(process.mu);
  if (use != Use::kProbes) process.limits.insert(this);
}

ConnectionLimit::~ConnectionLimit() {
  Process& process = Process::Get();
  MutexLock lock(process.mu);
  process.limits.erase(this);
}

absl::Status ConnectionLimit::Check() {
  MutexLock lock(Process::Get().mu);
  return CheckLocked();
}

absl::Status ConnectionLimit::Admit(int socket) {
  MutexLock lock(Process::Get().mu);
  absl::Status room = CheckLocked();
  if (room.ok()) sockets_[socket] = {SocketInode(socket), PeerPort(socket)};
  return room;
}

size_t ConnectionLimit::Count() {
  MutexLock lock(Process::Get().mu);
  ForgetClosed();
  return sockets_.size();
}

uint64_t ConnectionLimit::BytesTakenBy(std::string_view peer) {
  uint32_t port = 0;
  if (!peer.starts_with("ip") ||
      !absl::SimpleAtoi(std::string(peer.substr(peer.rfind(':') + 1)), &port))
    return 0;
  uint64_t bytes = 0;
  Process& process = Process::Get();
  MutexLock lock(process.mu);
  for (const ConnectionLimit* limit : process.limits) {
    for (const auto& [fd, socket] : limit->sockets_) {
      if (socket.peer_port != port || SocketInode(fd) != socket.inode) continue;
      tcp_info info{};
      socklen_t size = sizeof(info);
      if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) bytes += info.tcpi_bytes_acked;
    }
  }
  return bytes;
}

void ConnectionLimit::ForgetClosed() {
  if (!look_again_at_.passed()) return;
  const Deadline start = Deadline::Now();
  const size_t before = sockets_.size();
  absl::erase_if(sockets_,
                 [](const auto& held) { return SocketInode(held.first) != held.second.inode; });
  // A flood at the limit must not keep a core busy with this.
  if (sockets_.size() == before) {
    look_again_at_ = Deadline::After(std::min(10 * start.elapsed(), absl::Milliseconds(100)));
  }
}

// The caller holds the process's lock, which the header cannot name.
absl::Status ConnectionLimit::CheckLocked() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const size_t files = limit.rlim_cur;
  const size_t own_most = use_ == Use::kProbes
                              ? std::min(max_connections_, std::max<size_t>(files / 32, 4))
                              : max_connections_;
  if (sockets_.size() >= own_most) ForgetClosed();
  if (sockets_.size() >= own_most) {
    return absl::UnavailableError(fmt::format("it is at its limit of {} connections", own_most));
  }
  if (use_ == Use::kProbes) return absl::OkStatus();
  // Anyone can open connections to HTTP, and followers must still get in.
  if (use_ != Use::kGrpc && Process::Get().Holds(files / 2, /*with_grpc=*/false)) {
    return absl::UnavailableError(fmt::format(
        "the process has the {} connections other than gRPC that its limit of {} open files allows",
        files / 2, files));
  }
  // A quarter is for tables, and an eighth for other files, outgoing connections and probes.
  if (const size_t most = files / 8 * 5; Process::Get().Holds(most, /*with_grpc=*/true)) {
    return absl::UnavailableError(fmt::format(
        "the process has the {} connections that its limit of {} open files allows", most, files));
  }
  // A new descriptor gets the lowest free number, so a high one shows that few are left.
  if (const Descriptor next(eventfd(0, EFD_CLOEXEC));
      !next.is_open() || static_cast<size_t>(next.get()) >= files - files / 16) {
    return absl::UnavailableError(
        fmt::format("the process is short of descriptors, with a limit of {} open files", files));
  }
  return absl::OkStatus();
}

}  // namespace qs::internal
