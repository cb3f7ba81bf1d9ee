#include "serve/access_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "util/descriptor.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

absl::Status AccessLog::Check(const std::string& path, const std::string& new_dir) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return Invalid("{} is a directory", path);
  const fs::path folder = (fs::absolute(path).parent_path() / "").lexically_normal();
  const fs::path created = (fs::absolute(new_dir) / "").lexically_normal();
  if (!fs::exists(folder, ignored) && created.native().starts_with(folder.native())) {
    return absl::OkStatus();
  }
  if (access(fs::exists(path, ignored) ? path.c_str() : folder.c_str(), W_OK) == 0) {
    return absl::OkStatus();
  }
  return SystemError("cannot open the access log " + path);
}

void AccessLog::Add(std::string_view key) {
  constexpr size_t kMaxPendingBytes = size_t{16} << 20;
  const std::string line = PercentEncode(key) + '\n';
  const std::lock_guard lock(mu_);
  if (pending_.size() < kMaxPendingBytes) pending_ += line;
}

absl::Status AccessLog::Flush() {
  std::string lines;
  {
    const std::lock_guard lock(mu_);
    lines.swap(pending_);
  }
  // Keys may be as private as values.
  const int fd = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (fd < 0) return SystemError("cannot open the access log " + path_);
  const Descriptor owner(fd);
  struct stat info = {};
  if (fstat(fd, &info) == 0 && static_cast<uint64_t>(info.st_size) >= limit_bytes_) {
    return absl::ResourceExhaustedError(
        fmt::format("the access log {} has reached access-log-limit", path_));
  }
  for (std::string_view rest = lines; !rest.empty();) {
    const ssize_t written = write(fd, rest.data(), rest.size());
    if (written < 0) return SystemError("cannot write the access log " + path_);
    rest.remove_prefix(written);
  }
  return absl::OkStatus();
}

}  // namespace qs::program
