#include "util/confined_folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <climits>

#include "absl/strings/str_split.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;

std::string ParentOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

const char* LastPart(const std::string& path) { return path.c_str() + (path.rfind('/') + 1); }

// If the result is not open, errno says why.
Descriptor Descend(int top, const std::string& path, bool create) {
  Descriptor folder(openat(top, ".", kFolderFlags));
  for (const absl::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    if (!folder.is_open()) break;
    const std::string name(part);
    if (create && mkdirat(folder.get(), name.c_str(), ACCESSPERMS) != 0 && errno != EEXIST)
      return {};
    folder = Descriptor(openat(folder.get(), name.c_str(), kFolderFlags | O_NOFOLLOW));
  }
  return folder;
}

// Whether errno says that a path leads through something other than folders, or ends in a folder.
bool WrongKind() { return errno == ENOTDIR || errno == ELOOP || errno == EISDIR; }
bool NoSuchFile() { return errno == ENOENT || WrongKind(); }

}  // namespace

absl::StatusOr<ConfinedFolder> ConfinedFolder::Open(const std::string& path) {
  ConfinedFolder folder;
  folder.path_ = path;
  folder.fd_ = Descriptor(open(path.c_str(), kFolderFlags));
  if (!folder.fd_.is_open()) return SystemError("cannot open " + path);
  return folder;
}

absl::StatusOr<ConfinedFolder> ConfinedFolder::OpenBelow(const std::string& path) const {
  ConfinedFolder folder;
  folder.path_ = fmt::format("{}/{}", path_, path);
  folder.fd_ = Descend(fd(), path, /*create=*/false);
  if (!folder.fd_.is_open()) return Error("open", path);
  return folder;
}

absl::Status ConfinedFolder::Write(const std::string& path, std::string_view content) const {
  const Descriptor parent = Descend(fd(), ParentOf(path), /*create=*/true);
  if (!parent.is_open() || (unlinkat(parent.get(), LastPart(path), 0) != 0 && errno != ENOENT)) {
    return WrongKind() ? absl::AlreadyExistsError(path) : Error("write", path);
  }
  const Descriptor file(
      openat(parent.get(), LastPart(path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE));
  if (!file.is_open()) return Error("write", path);
  while (!content.empty()) {
    const ssize_t written = write(file.get(), content.data(), content.size());
    if (written < 0 && errno != EINTR) return Error("write", path);
    if (written > 0) content.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::Status ConfinedFolder::LinkIfFile(const ConfinedFolder& from, const std::string& path) const {
  const Descriptor source = Descend(from.fd(), ParentOf(path), /*create=*/false);
  struct stat info = {};
  if (!source.is_open() || fstatat(source.get(), LastPart(path), &info, AT_SYMLINK_NOFOLLOW) != 0) {
    return NoSuchFile() ? absl::OkStatus() : from.Error("read", path);
  }
  if (!S_ISREG(info.st_mode)) return absl::OkStatus();
  const Descriptor parent = Descend(fd(), ParentOf(path), /*create=*/true);
  if (parent.is_open() &&
      linkat(source.get(), LastPart(path), parent.get(), LastPart(path), 0) == 0) {
    return absl::OkStatus();
  }
  return Error("link", path);
}

absl::Status ConfinedFolder::Remove(const std::string& path) const {
  const auto remove = [this](const std::string& what, int flags) {
    const Descriptor parent = Descend(fd(), ParentOf(what), /*create=*/false);
    return parent.is_open() && unlinkat(parent.get(), LastPart(what), flags) == 0;
  };
  if (!remove(path, 0)) return NoSuchFile() ? absl::OkStatus() : Error("remove", path);
  std::string folder = ParentOf(path);
  while (!folder.empty() && remove(folder, AT_REMOVEDIR)) folder = ParentOf(folder);
  return absl::OkStatus();
}

absl::Status ConfinedFolder::SyncIfPresent(const std::string& path) const {
  const Descriptor file(openat(fd(), path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  const bool done = file.is_open() ? fsync(file.get()) == 0 : NoSuchFile();
  return done ? absl::OkStatus() : Error("sync", path);
}

bool ConfinedFolder::Has(const std::string& path) const {
  struct stat info = {};
  return fstatat(fd(), path.c_str(), &info, AT_SYMLINK_NOFOLLOW) == 0;
}

std::string ConfinedFolder::ReadLink(const std::string& name) const {
  std::string target(PATH_MAX, '\0');
  const ssize_t size = readlinkat(fd(), name.c_str(), target.data(), target.size());
  target.resize(size < 0 ? 0 : size);
  return target;
}

absl::Status ConfinedFolder::Error(std::string_view verb, std::string_view path) const {
  return SystemError(fmt::format("cannot {} {}/{}", verb, path_, path));
}

}  // namespace qs::program
