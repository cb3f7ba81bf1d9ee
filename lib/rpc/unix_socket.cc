#include "lib/rpc/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "lib/base/status.h"

namespace qs::internal {
namespace {

absl::Status CannotListen(const std::string& path, const std::string& reason) {
  return absl::FailedPreconditionError(fmt::format("cannot listen on {}: {}", Quote(path), reason));
}

std::string LastError() { return std::generic_category().message(errno); }

// Only a refusal shows that nobody listens.
bool IsAbandoned(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool refused = connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 &&
                       errno == ECONNREFUSED;
  close(fd);
  return refused;
}

}  // namespace

absl::StatusOr<std::unique_ptr<UnixSocket>> UnixSocket::Prepare(const std::string& path) {
  if (struct stat existing{}; lstat(path.c_str(), &existing) == 0) {
    if (!S_ISSOCK(existing.st_mode)) return CannotListen(path, "it exists and is not a socket");
    if (!IsAbandoned(path)) return CannotListen(path, "the address is in use by another server");
    unlink(path.c_str());
  }
  std::error_code ignored;
  const std::string absolute = std::filesystem::absolute(path, ignored);
  std::string staging = absolute + ".XXXXXX";
  if (mkdtemp(staging.data()) == nullptr) return CannotListen(path, LastError());
  const int fd = open(staging.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  std::unique_ptr<UnixSocket> socket(new UnixSocket(absolute, staging, fd));
  if (fd < 0) return CannotListen(path, LastError());
  return socket;
}

// Through the descriptor, since the real path could be too long for a socket.
std::string UnixSocket::bind_path() const { return fmt::format("/proc/self/fd/{}/s", staging_fd_); }

absl::Status UnixSocket::Publish() {
  struct stat bound {};
  const std::string staged = bind_path();
  // A link, unlike a rename, loses to a server that has taken the path meanwhile.
  if (chmod(staged.c_str(), S_IRUSR | S_IWUSR) != 0 || stat(staged.c_str(), &bound) != 0 ||
      link(staged.c_str(), path_.c_str()) != 0) {
    return CannotListen(path_, LastError());
  }
  published_inode_ = bound.st_ino;
  unlink(staged.c_str());
  rmdir(staging_.c_str());
  return absl::OkStatus();
}

UnixSocket::~UnixSocket() {
  if (struct stat now{}; lstat(path_.c_str(), &now) == 0 && now.st_ino == published_inode_) {
    unlink(path_.c_str());
  }
  if (published_inode_ == 0) {
    unlink(bind_path().c_str());
    rmdir(staging_.c_str());
  }
  close(staging_fd_);
}

}  // namespace qs::internal
