#include "cli/mirror.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "formats/record.h"
#include "formats/tree.h"
#include "util/folder.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr const char* kMarker = "..qs-export";
constexpr const char* kNewLink = "..data-next";
constexpr std::string_view kSetPrefix = "..set-";

// Leaves room for the directory's own path within what a program can open.
constexpr size_t kMaxPathBytes = PATH_MAX / 2;
// Above this many files, one sync of the file system is faster than a sync of each.
constexpr size_t kMostFilesSyncedSingly = 100;

absl::Status CheckPath(std::string_view path) {
  if (path.empty()) return Invalid("it is the prefix itself");
  if (path.starts_with('/'))
    return Invalid("its path would be absolute; end the prefix with a slash");
  if (path.starts_with("..")) return Invalid("its path starts with two dots");
  if (path.find('\0') != std::string_view::npos) return Invalid("it has a zero byte");
  if (path.size() > kMaxPathBytes) return Invalid("its path has more than {} bytes", kMaxPathBytes);
  const std::vector<absl::string_view> parts = absl::StrSplit(Absl(path), '/');
  if (parts.size() > kMaxNesting) return Invalid("it has more than {} parts", kMaxNesting);
  for (const absl::string_view part : parts) {
    if (part.empty() || part == "." || part == "..") return Invalid("a part is empty, . or ..");
    if (part.size() > NAME_MAX) return Invalid("a part has more than {} bytes", NAME_MAX);
  }
  return absl::OkStatus();
}

std::string LinkTarget(const std::string& name) {
  return fmt::format("{}/{}", kCurrentSetLink, name);
}

}  // namespace

Mirror::Mirror(std::string dir, size_t hidden_bytes)
    : dir_(std::move(dir)), hidden_bytes_(hidden_bytes) {}

absl::StatusOr<std::unique_ptr<Mirror>> Mirror::Open(const std::string& dir,
                                                     std::string_view prefix) {
  std::unique_ptr<Mirror> mirror(new Mirror(dir, prefix.rfind('/') + 1));
  QS_RETURN_IF_ERROR(mirror->Claim());
  return mirror;
}

Mirror::~Mirror() {
  if (lock_.is_open()) Sweep().IgnoreError();  // The next export sweeps again.
}

absl::Status Mirror::Claim() {
  if (mkdir(dir_.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    return SystemError("cannot create " + dir_);
  QS_ASSIGN_OR_RETURN(top_, ConfinedFolder::Open(dir_));
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(dir_));
  if (!names.empty() && std::ranges::count(names, kMarker) == 0) {
    return Invalid("{} holds {} and was not made by qs export; name a new or empty directory", dir_,
                   Quote(names[0]));
  }
  Descriptor marker(
      openat(top_.fd(), kMarker, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!marker.is_open()) return SystemError(fmt::format("cannot write {}/{}", dir_, kMarker));
  if (flock(marker.get(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? Invalid("another qs export is writing to {}", dir_)
                                : SystemError("cannot lock " + dir_);
  }
  lock_ = std::move(marker);
  removed_ = RemovedNames(dir_);
  return absl::OkStatus();
}

absl::Status Mirror::BeginNextSet() {
  if (begun_) return absl::OkStatus();
  // A reader that still has the old set's path must find it gone, and not half changed.
  const std::string name = fmt::format("{}{:08x}", kSetPrefix, std::random_device()());
  const int failed = next_.name.empty()
                         ? mkdirat(top_.fd(), name.c_str(), ACCESSPERMS)
                         : renameat(top_.fd(), next_.name.c_str(), top_.fd(), name.c_str());
  if (failed != 0) return SystemError("cannot write to " + dir_);
  next_.name = name;
  QS_ASSIGN_OR_RETURN(next_.folder, top_.OpenBelow(name));
  // All are removed first, since a path may have changed between file and folder.
  for (const std::string& path : behind_) QS_RETURN_IF_ERROR(next_.folder.Remove(path));
  for (const std::string& path : behind_) {
    QS_RETURN_IF_ERROR(next_.folder.LinkIfFile(current_.folder, path));
  }
  begun_ = true;
  return absl::OkStatus();
}

absl::Status Mirror::Place(const std::string& key, const std::string& value) {
  const std::string path = key.substr(hidden_bytes_);
  // Consul stores a folder as a key of this kind.
  if (key.ends_with('/') && value.empty()) return absl::OkStatus();
  QS_RETURN_IF_ERROR(CheckPath(path));
  const absl::Status status = next_.folder.Write(path, value);
  if (absl::IsAlreadyExists(status)) return Invalid("one path would be both a file and a folder");
  if (status.ok()) changed_.insert(path);
  return status;
}

absl::Status Mirror::Set(const std::string& key, const std::string* value) {
  if (key.size() < hidden_bytes_) return absl::DataLossError("a key is outside the prefix");
  QS_RETURN_IF_ERROR(BeginNextSet());
  const bool was_unplaced = unplaced_.erase(key) > 0;
  if (value != nullptr) {
    const absl::Status status = Place(key, *value);
    if (!absl::IsInvalidArgument(status)) return status;
    unplaced_[key] = *value;
    return absl::OkStatus();
  }
  const std::string path = key.substr(hidden_bytes_);
  if (was_unplaced || !CheckPath(path).ok()) return absl::OkStatus();
  changed_.insert(path);
  return next_.folder.Remove(path);
}

absl::Status Mirror::Clear() {
  current_ = {};
  next_ = {};
  begun_ = false;
  behind_.clear();
  changed_.clear();
  names_.clear();
  unplaced_.clear();
  return Sweep();
}

// Otherwise a power cut could leave the link leading to empty files.
absl::Status Mirror::SyncNextSet() {
  if (behind_.size() + changed_.size() > kMostFilesSyncedSingly) {
    return syncfs(top_.fd()) == 0 ? absl::OkStatus() : SystemError("cannot sync " + dir_);
  }
  std::set<std::string> paths = {"."};
  for (const auto* touched : {&behind_, &changed_}) {
    for (const std::string& path : *touched) {
      for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/', end - 1)) {
        paths.insert(path.substr(0, end));
      }
    }
  }
  for (const std::string& path : paths) QS_RETURN_IF_ERROR(next_.folder.SyncIfPresent(path));
  return top_.SyncIfPresent(".");
}

bool Mirror::IsOwnLink(const std::string& name) const {
  return top_.ReadLink(name) == LinkTarget(name);
}

absl::Status Mirror::LinkNames() {
  if (const std::optional<std::vector<std::string>> removed = removed_.Take()) {
    unchecked_.insert(removed->begin(), removed->end());
  } else {
    unchecked_ = names_;
  }
  absl::Status obstacle;
  for (auto next = unchecked_.begin(); next != unchecked_.end();) {
    const std::string& name = *next;
    if (!names_.contains(name) || IsOwnLink(name) ||
        symlinkat(LinkTarget(name).c_str(), top_.fd(), name.c_str()) == 0) {
      next = unchecked_.erase(next);
      continue;
    }
    if (errno != EEXIST) return SystemError(fmt::format("cannot create {}/{}", dir_, name));
    obstacle.Update(absl::AlreadyExistsError(
        fmt::format("cannot create {}/{}: File exists; move it out of the way", dir_, name)));
    ++next;
  }
  return obstacle;
}

absl::StatusOr<bool> Mirror::Publish() {
  QS_RETURN_IF_ERROR(BeginNextSet());
  // The key that was in the way may be gone by now.
  for (; !unplaced_.empty(); unplaced_.erase(unplaced_.begin())) {
    const auto& [key, value] = *unplaced_.begin();
    QS_RETURN_IF_ERROR(
        Within(fmt::format("the key {} cannot be a file", Quote(key)), Place(key, value)));
  }

  // A link that leads nowhere is an absent file. So new links come before the swap and old ones go
  // after it, and the swap alone changes what can be read.
  std::set<std::string> names;
  for (const std::string& path : changed_) names.insert(path.substr(0, path.find('/')));
  std::vector<std::string> gone;
  for (const std::string& name : names) {
    if (next_.folder.Has(name)) {
      names_.insert(name);
      unchecked_.insert(name);
    } else {
      names_.erase(name);
      gone.push_back(name);
    }
  }
  QS_RETURN_IF_ERROR(LinkNames());
  const bool first = current_.name.empty();
  if (!first && changed_.empty()) return false;

  QS_RETURN_IF_ERROR(SyncNextSet());
  unlinkat(top_.fd(), kNewLink, 0);  // An export that was killed may have left it.
  if (symlinkat(next_.name.c_str(), top_.fd(), kNewLink) != 0 ||
      renameat(top_.fd(), kNewLink, top_.fd(), std::string(kCurrentSetLink).c_str()) != 0) {
    return SystemError(fmt::format("cannot write {}/{}", dir_, kCurrentSetLink));
  }
  QS_RETURN_IF_ERROR(top_.SyncIfPresent("."));
  std::swap(current_, next_);
  behind_ = std::exchange(changed_, {});
  begun_ = false;
  for (const std::string& name : gone) {
    if (IsOwnLink(name)) QS_RETURN_IF_ERROR(top_.Remove(name));
  }
  if (first) QS_RETURN_IF_ERROR(Sweep());
  return true;
}

absl::Status Mirror::Sweep() {
  const std::string current = top_.ReadLink(std::string(kCurrentSetLink));
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(dir_));
  for (const std::string& name : names) {
    if (name.starts_with(kSetPrefix) && name != current) {
      std::error_code error;
      std::filesystem::remove_all(std::filesystem::path(dir_) / name, error);  // Follows no link.
      if (error)
        return absl::FailedPreconditionError(
            fmt::format("cannot remove {}/{}: {}", dir_, name, error.message()));
    } else if (IsOwnLink(name) && !top_.Has(LinkTarget(name))) {
      QS_RETURN_IF_ERROR(top_.Remove(name));
    }
  }
  return absl::OkStatus();
}

}  // namespace qs::program
