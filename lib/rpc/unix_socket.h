// Gives a server's unix socket its name, safely.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace qs::internal {

// gRPC would take the path from a running server, and create the socket under the host's umask.
// So it binds inside a private directory, and the socket is moved out once it is owner-only.
class UnixSocket {
 public:
  // Fails if a server is listening at `path`, or if something other than a socket is there.
  static absl::StatusOr<std::unique_ptr<UnixSocket>> Prepare(const std::string& path);
  // Removes the socket, unless another server has replaced it.
  ~UnixSocket();

  std::string bind_path() const;
  absl::Status Publish();

 private:
  UnixSocket(std::string path, std::string staging, int staging_fd)
      : path_(std::move(path)), staging_(std::move(staging)), staging_fd_(staging_fd) {}

  const std::string path_;
  const std::string staging_;
  const int staging_fd_;
  ino_t published_inode_ = 0;
};

}  // namespace qs::internal
