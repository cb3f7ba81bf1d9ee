// Gives a server's unix socket its name, safely.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "lib/util/descriptor.h"

namespace qs::internal {

// A socket that is bound but not yet listening looks abandoned to another server, and has the
// host's umask. So it is made inside a private directory, and moved out once it is ready.
class UnixSocket {
 public:
  // Fails if a server is listening at `path`, or if something other than a socket is there.
  static absl::StatusOr<std::unique_ptr<UnixSocket>> Prepare(const std::string& path);
  // Removes the socket, unless another server has replaced it.
  ~UnixSocket();

  // Call it once. The socket does not block, and only its owner can connect.
  absl::StatusOr<Descriptor> Listen();

 private:
  UnixSocket(std::string path, std::string staging)
      : path_(std::move(path)), staging_(std::move(staging)) {}

  const std::string path_;
  const std::string staging_;
  ino_t published_inode_ = 0;
};

}  // namespace qs::internal
