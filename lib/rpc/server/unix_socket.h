// Gives a server's unix socket its name, safely.
#pragma once

#include <sys/types.h>

#include <string>

#include "absl/status/statusor.h"
#include "lib/util/descriptor.h"
#include "qs/listener.h"

namespace qs::internal {

// A socket that is bound but not yet listening looks abandoned to another server, and has the
// host's umask. So it is made inside a private directory, and linked to its path once it is ready.
class UnixSocketFile {
 public:
  UnixSocketFile() = default;
  UnixSocketFile(const UnixSocketFile&) = delete;
  // Removes the file, unless another server has replaced it.
  ~UnixSocketFile();

  // Call it once. Fails if a server is listening at `path`, or if something other than a socket is
  // there. The socket does not block.
  absl::StatusOr<Descriptor> Listen(const std::string& path, const SocketAccess& access);

 private:
  std::string path_;  // Absolute, since the host may change its working directory.
  ino_t inode_ = 0;
};

}  // namespace qs::internal
