#include "lib/rpc/server/unix_socket.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::Status Failure() { return absl::FailedPreconditionError(LastError()); }

Descriptor NewSocket() {
  return Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// Calls `connect` or `bind`.
int AtPath(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
           const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address));
}

// Only a refusal shows that nobody listens.
bool IsAbandoned(const std::string& path) {
  const Descriptor probe = NewSocket();
  return AtPath(connect, probe, path) != 0 && errno == ECONNREFUSED;
}

// The value that chown takes, which for an empty name changes nothing.
absl::StatusOr<gid_t> FindGroup(const std::string& name) {
  if (name.empty()) return static_cast<gid_t>(-1);
  std::vector<char> members(size_t{1} << 20);
  group entry{};
  group* found = nullptr;
  getgrnam_r(name.c_str(), &entry, members.data(), members.size(), &found);
  if (found != nullptr) return found->gr_gid;
  if (gid_t number = 0; absl::SimpleAtoi(name, &number)) return number;
  return absl::InvalidArgumentError(fmt::format("there is no group {}", Quote(name)));
}

}  // namespace

absl::StatusOr<Descriptor> UnixSocketFile::Listen(const std::string& path,
                                                  const SocketAccess& access) {
  if (access.mode > ACCESSPERMS) {
    return absl::InvalidArgumentError(
        fmt::format("a socket's mode is at most octal 777, not {:o}", access.mode));
  }
  QS_ASSIGN_OR_RETURN(const gid_t group, FindGroup(access.group));
  if (struct stat existing{}; lstat(path.c_str(), &existing) == 0) {
    if (!S_ISSOCK(existing.st_mode)) {
      return absl::FailedPreconditionError("the name is in use by something that is not a socket");
    }
    if (!IsAbandoned(path)) {
      return absl::FailedPreconditionError("the address is in use by another server");
    }
    unlink(path.c_str());
  }
  std::error_code ignored;
  path_ = std::filesystem::absolute(path, ignored);
  std::string staging = path_ + ".XXXXXX";
  if (mkdtemp(staging.data()) == nullptr) return Failure();
  const absl::Cleanup remove_staging = [&staging] {
    unlink((staging + "/s").c_str());
    rmdir(staging.c_str());
  };
  const Descriptor directory(open(staging.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory.is_open()) return Failure();
  // Through the descriptor, since the real path could be too long for a socket.
  const std::string staged = fmt::format("/proc/self/fd/{}/s", directory.get());
  Descriptor socket = NewSocket();
  struct stat bound {};
  if (!socket.is_open() || AtPath(bind, socket, staged) != 0) return Failure();
  if (!access.group.empty() && chown(staged.c_str(), static_cast<uid_t>(-1), group) != 0) {
    return absl::FailedPreconditionError(
        fmt::format("cannot give the socket to group {}: {}", Quote(access.group), LastError()));
  }
  // A link, unlike a rename, loses to a server that has taken the path meanwhile.
  if (chmod(staged.c_str(), access.mode) != 0 || listen(socket.get(), INT_MAX) != 0 ||
      stat(staged.c_str(), &bound) != 0 || link(staged.c_str(), path_.c_str()) != 0) {
    return Failure();
  }
  inode_ = bound.st_ino;
  return socket;
}

UnixSocketFile::~UnixSocketFile() {
  struct stat now {};
  if (lstat(path_.c_str(), &now) == 0 && now.st_ino == inode_) unlink(path_.c_str());
}

}  // namespace qs::internal
