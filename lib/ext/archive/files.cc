#include "lib/ext/archive/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::StatusCode CodeOf(int error) {
  constexpr std::array kPassing = {EAGAIN, EINTR,  EIO,    EMFILE,   ENFILE,
                                   ENOLCK, ENOMEM, ESTALE, ETIMEDOUT};
  if (error == ENOENT) return absl::StatusCode::kNotFound;
  return std::ranges::count(kPassing, error) > 0 ? absl::StatusCode::kUnavailable
                                                 : absl::StatusCode::kFailedPrecondition;
}

// Reads errno unless `succeeded`.
absl::Status Check(bool succeeded, std::string_view action, const std::string& path) {
  if (succeeded) return absl::OkStatus();
  const int error = errno;
  return {CodeOf(error), fmt::format("cannot {} {}: {}", action, Quote(path),
                                     std::generic_category().message(error))};
}

FileInfo ToInfo(std::string name, const struct stat& info) {
  return {std::move(name), static_cast<uint64_t>(info.st_size),
          absl::TimeFromTimespec(info.st_mtim)};
}

absl::Status SyncFolder(const std::string& path) {
  QS_ASSIGN_OR_RETURN(const File folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

absl::StatusOr<std::vector<FileInfo>> List(const std::string& folder, std::string_view prefix,
                                           bool nested) {
  const std::unique_ptr<DIR, int (*)(DIR*)> dir(opendir(folder.c_str()), closedir);
  QS_RETURN_IF_ERROR(Check(dir != nullptr, "list", folder));
  std::vector<FileInfo> files;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  for (errno = 0; const dirent* entry = readdir(dir.get()); errno = 0) {
    if (!std::string_view(entry->d_name).starts_with(prefix)) continue;
    struct stat info = {};
    const bool examined = fstatat(dirfd(dir.get()), entry->d_name, &info, 0) == 0;
    QS_RETURN_IF_ERROR(Check(examined || errno == ENOENT, "list", folder));
    if (examined && S_ISREG(info.st_mode)) files.push_back(ToInfo(entry->d_name, info));
    const std::string_view name = entry->d_name;
    if (!nested || !S_ISDIR(info.st_mode) || name == "." || name == ".." || name == "lost+found")
      continue;
    QS_ASSIGN_OR_RETURN(std::vector<FileInfo> below,
                        List(fmt::format("{}{}/", folder, name), "", nested));
    for (FileInfo& file : below) {
      file.name = fmt::format("{}/{}", name, file.name);
      files.push_back(std::move(file));
    }
  }
  QS_RETURN_IF_ERROR(Check(errno == 0, "list", folder));
  return files;
}

}  // namespace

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
  if (fd_ < 0) return;
  flock(fd_, LOCK_UN);
  close(fd_);
}

absl::StatusOr<FileInfo> File::Info() const {
  struct stat info = {};
  QS_RETURN_IF_ERROR(Check(fstat(fd_, &info) == 0, "examine", path_));
  return ToInfo(path_, info);
}

absl::StatusOr<std::string> File::Read(uint64_t offset, uint64_t length) const {
  QS_ASSIGN_OR_RETURN(const FileInfo info, Info());
  std::string bytes(std::min(length, info.size - std::min(offset, info.size)), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(fd_, &bytes[done], bytes.size() - done, offset + done);
    QS_RETURN_IF_ERROR(Check(count >= 0, "read", path_));
    if (count == 0) bytes.resize(done);
    done += count;
  }
  return bytes;
}

absl::Status File::Write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(fd_, bytes.data(), bytes.size());
    QS_RETURN_IF_ERROR(Check(count >= 0, "write", path_));
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const { return Check(fsync(fd_) == 0, "sync", path_); }

absl::Status File::TryLock() const {
  if (flock(fd_, LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
  return errno == EWOULDBLOCK ? absl::AbortedError(Quote(path_) + " is locked")
                              : Check(false, "lock", path_);
}

void File::Touch() const { futimens(fd_, nullptr); }

absl::Status CreateFolder(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string part = path.substr(0, end);
    if (access(part.c_str(), F_OK) == 0) continue;
    QS_RETURN_IF_ERROR(Check(mkdir(part.c_str(), 0777) == 0 || errno == EEXIST, "create", part));
    QS_RETURN_IF_ERROR(SyncFolder(part + "/.."));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<FileInfo>> ListFiles(const std::string& folder,
                                                std::string_view prefix) {
  return List(folder, prefix, /*nested=*/false);
}

absl::StatusOr<std::vector<FileInfo>> ListFilesBelow(const std::string& folder,
                                                     std::string_view prefix) {
  return List(folder, prefix, /*nested=*/true);
}

absl::Status ReplaceFile(const std::string& folder, const std::string& name,
                         std::string_view bytes) {
  const std::string path = folder + name;
  const std::string draft = path + ".tmp";
  QS_ASSIGN_OR_RETURN(const File file, File::Open(draft, O_WRONLY | O_CREAT | O_TRUNC));
  absl::Status status = file.Write(bytes);
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = Check(rename(draft.c_str(), path.c_str()) == 0, "replace", path);
  if (status.ok()) return SyncFolder(folder);
  unlink(draft.c_str());
  return status;
}

absl::Status RemoveFile(const std::string& path) {
  return Check(unlink(path.c_str()) == 0 || errno == ENOENT, "remove", path);
}

}  // namespace qs::internal
