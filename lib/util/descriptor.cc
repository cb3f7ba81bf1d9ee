#include "lib/util/descriptor.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <array>

namespace qs::internal {
namespace {

absl::Status ReadError() {
  const bool transient = errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == EIO;
  return {transient ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
          LastError()};
}

}  // namespace

absl::StatusOr<std::string> ReadSmallFile(const std::string& path, size_t max_mib) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.is_open()) return ReadError();
  std::string contents;
  for (std::array<char, 4096> buffer{}; contents.size() <= max_mib << 20;) {
    const ssize_t bytes = read(file.get(), buffer.data(), buffer.size());
    if (bytes == 0) return contents;
    if (bytes < 0 && errno != EINTR) return ReadError();
    if (bytes > 0) contents.append(buffer.data(), bytes);
  }
  return absl::InvalidArgumentError(fmt::format("it is above {} MiB", max_mib));
}

}  // namespace qs::internal
