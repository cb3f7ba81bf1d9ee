#include "lib/storage/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "lib/util/status.h"

namespace qs::internal {

namespace fs = std::filesystem;

std::error_code LastError() { return {errno, std::generic_category()}; }

absl::Status FileError(std::string_view action, const std::string& path, std::error_code error) {
  const bool full = error == std::errc::no_space_on_device;
  return {full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kFailedPrecondition,
          fmt::format("cannot {} {}: {}", action, Quote(path), error.message())};
}

absl::StatusOr<std::vector<std::string>> ListNames(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(path, error); it != fs::directory_iterator();
       it.increment(error)) {
    names.push_back(it->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) return FileError("list", path, error);
  return names;
}

absl::Status SyncPath(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return FileError("open", path);
  absl::Status status = fsync(fd) == 0 ? absl::OkStatus() : FileError("sync", path);
  close(fd);
  return status;
}

absl::Status CreateDurably(const std::string& path, mode_t mode) {
  const fs::path dir = path;
  std::error_code error;
  if (fs::exists(dir, error) || !dir.has_relative_path()) return absl::OkStatus();
  if (!dir.has_filename()) return CreateDurably(dir.parent_path(), mode);  // It ends in a slash.
  QS_RETURN_IF_ERROR(CreateDurably(dir.parent_path(), ACCESSPERMS));
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) return FileError("create", path);
  return SyncPath(dir.parent_path());
}

}  // namespace qs::internal
