#include "util/whole_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <system_error>

#include "util/descriptor.h"
#include "util/status.h"

namespace qs::program {

namespace fs = std::filesystem;

std::string PartialName(const fs::path& path) {
  return fmt::format("{}.{:08x}.partial", path.string(), std::random_device()());
}

absl::Status RenameDurably(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) return SystemError("cannot write " + to.string());
  const std::string folder = to.has_parent_path() ? to.parent_path() : ".";
  const int fd = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return SystemError("cannot open " + folder);
  const Descriptor owner(fd);
  return fsync(fd) == 0 ? absl::OkStatus() : SystemError("cannot sync " + folder);
}

absl::StatusOr<std::unique_ptr<WholeFile>> WholeFile::Create(const std::string& path) {
  struct stat old = {};
  const bool replaces = stat(path.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) return Invalid("{} is not a regular file", path);
  std::unique_ptr<WholeFile> file(new WholeFile);
  std::error_code error;
  file->path_ = fs::weakly_canonical(path, error);
  if (error) return Invalid("cannot write {}: {}", path, error.message());
  file->temporary_ = PartialName(file->path_);
  const int fd =
      open(file->temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (fd < 0) return file->WriteError();
  file->stream_ = fdopen(fd, "w");
  if (file->stream_ == nullptr) {
    const absl::Status failure = file->WriteError();
    close(fd);
    unlink(file->temporary_.c_str());
    return failure;
  }
  if (replaces) {
    // Only root may give a file away. Anyone else's replacement is their own.
    if (fchown(fd, old.st_uid, old.st_gid) != 0 && geteuid() == 0) return file->WriteError();
    if (fchmod(fd, old.st_mode & ACCESSPERMS) != 0) return file->WriteError();
  }
  return file;
}

WholeFile::~WholeFile() {
  if (stream_ == nullptr) return;
  (void)std::fclose(stream_);
  unlink(temporary_.c_str());  // After a commit, nothing has that name.
}

absl::Status WholeFile::Write(std::string_view data) {
  if (std::fwrite(data.data(), 1, data.size(), stream_) == data.size()) return absl::OkStatus();
  return WriteError();
}

absl::Status WholeFile::Commit() {
  if (std::fflush(stream_) != 0 || fsync(fileno(stream_)) != 0) return WriteError();
  return RenameDurably(temporary_, path_);
}

absl::Status WholeFile::WriteError() const { return SystemError("cannot write " + path_.string()); }

}  // namespace qs::program
