#include "lib/util/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <system_error>

#include <filesystem>
#include "lib/util/status.h"

namespace qs::internal {
namespace {

namespace fs = std::filesystem;

// Reads errno unless `succeeded`.
absl::Status Check(bool succeeded, std::string_view action, const std::string& path) {
  return succeeded ? absl::OkStatus() : ErrnoError(action, path);
}

FileInfo ToInfo(std::string name, const struct stat& info) {
  return {std::move(name), static_cast<uint64_t>(info.st_size),
          absl::TimeFromTimespec(info.st_mtim)};
}

}  // namespace

absl::Status ErrnoError(std::string_view action, const std::string& path, int error) {
  constexpr std::array kTransient = {EAGAIN, EINTR,  EIO,    EMFILE,   ENFILE,
                                     ENOLCK, ENOMEM, ESTALE, ETIMEDOUT};
  absl::StatusCode code = absl::StatusCode::kFailedPrecondition;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == ENOSPC) code = absl::StatusCode::kResourceExhausted;
  if (std::ranges::count(kTransient, error) > 0) code = absl::StatusCode::kUnavailable;
  return {code, fmt::format("cannot {} {}: {}", action, Quote(path),
                            std::generic_category().message(error))};
}

absl::StatusOr<File> File::Open(const std::string& path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
  QS_RETURN_IF_ERROR(Check(fd >= 0, "open", path));
  return File(path, fd);
}

absl::StatusOr<File> File::InMemory() {
  const std::string name = "a file in memory";
  const int fd = memfd_create("qs", MFD_CLOEXEC);
  QS_RETURN_IF_ERROR(Check(fd >= 0, "create", name));
  return File(name, fd);
}

// Unlocks explicitly, since a child that the host has forked may share the descriptor.
File::~File() {
  if (fd_.is_open()) flock(fd_.get(), LOCK_UN);
}

absl::StatusOr<FileInfo> File::Info() const {
  struct stat info = {};
  QS_RETURN_IF_ERROR(Check(fstat(fd_.get(), &info) == 0, "examine", path_));
  return ToInfo(path_, info);
}

absl::StatusOr<std::string> File::Read(uint64_t offset, uint64_t length) const {
  QS_ASSIGN_OR_RETURN(const FileInfo info, Info());
  std::string bytes(std::min(length, info.size - std::min(offset, info.size)), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(fd_.get(), &bytes[done], bytes.size() - done, offset + done);
    QS_RETURN_IF_ERROR(Check(count >= 0, "read", path_));
    if (count == 0) bytes.resize(done);
    done += count;
  }
  return bytes;
}

absl::Status File::Write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(fd_.get(), bytes.data(), bytes.size());
    QS_RETURN_IF_ERROR(Check(count >= 0, "write", path_));
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const { return Check(fsync(fd_.get()) == 0, "sync", path_); }

absl::Status File::TryLock() const {
  if (flock(fd_.get(), LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
  return errno == EWOULDBLOCK ? absl::AbortedError(Quote(path_) + " is locked")
                              : ErrnoError("lock", path_);
}

void File::Touch() const { futimens(fd_.get(), nullptr); }

absl::StatusOr<std::string> ReadFilePrefix(const std::string& path, uint64_t max_bytes) {
  QS_ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  return file.Read(0, max_bytes);
}

absl::Status SyncFile(const std::string& path) {
  QS_ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  return file.Sync();
}

absl::Status CreateFolder(const std::string& path, mode_t mode) {
  const fs::path dir = path;
  if (access(path.c_str(), F_OK) == 0 || !dir.has_relative_path()) return absl::OkStatus();
  if (!dir.has_filename()) return CreateFolder(dir.parent_path(), mode);  // It ends in a slash.
  QS_RETURN_IF_ERROR(CreateFolder(dir.parent_path()));
  QS_RETURN_IF_ERROR(Check(mkdir(path.c_str(), mode) == 0 || errno == EEXIST, "create", path));
  return SyncFile(dir.parent_path());
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(path, error); it != fs::directory_iterator();
       it.increment(error)) {
    names.push_back(it->path().filename());
  }
  if (error && error.value() != ENOENT) return ErrnoError("list", path, error.value());
  return names;
}

absl::StatusOr<std::vector<FileInfo>> ListFiles(const std::string& folder, std::string_view prefix,
                                                bool nested) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::vector<FileInfo> files;
  for (const std::string& name : names) {
    if (!name.starts_with(prefix)) continue;
    const std::string path = folder + name;
    struct stat info = {};
    QS_RETURN_IF_ERROR(Check(stat(path.c_str(), &info) == 0 || errno == ENOENT, "list", folder));
    if (S_ISREG(info.st_mode)) files.push_back(ToInfo(name, info));
    if (!nested || !S_ISDIR(info.st_mode) || name == "lost+found") continue;
    QS_ASSIGN_OR_RETURN(const std::vector<FileInfo> below, ListFiles(path + "/", "", nested));
    for (const FileInfo& file : below) {
      files.push_back({fmt::format("{}/{}", name, file.name), file.size, file.modified});
    }
  }
  return files;
}

absl::Status ReplaceFile(const std::string& folder, const std::string& name,
                         std::string_view bytes) {
  const std::string path = folder + name;
  const std::string temporary = path + ".tmp";
  QS_ASSIGN_OR_RETURN(const File file, File::Open(temporary, O_WRONLY | O_CREAT | O_TRUNC));
  absl::Status status = file.Write(bytes);
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = Check(rename(temporary.c_str(), path.c_str()) == 0, "replace", path);
  if (status.ok()) return SyncFile(folder);
  unlink(temporary.c_str());
  return status;
}

absl::Status RemoveFile(const std::string& path) {
  return Check(unlink(path.c_str()) == 0 || errno == ENOENT, "remove", path);
}

}  // namespace qs::internal
