#include "lib/storage/directory.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include <utility>
#include "absl/time/clock.h"
#include "lib/storage/engine.h"
#include "lib/storage/files.h"
#include "lib/util/deadline.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

namespace fs = std::filesystem;

std::string MarkerPath(const std::string& path) { return path + "/" + Marker::kFileName; }

// Files that another user wrote would keep the owner's service from starting. An empty directory
// may belong to someone else, as a fresh volume does, unless this process runs as root.
absl::Status CheckOwner(const std::string& path) {
  struct stat file {};
  if (stat(MarkerPath(path).c_str(), &file) != 0 &&
      (geteuid() != 0 || stat(path.c_str(), &file) != 0)) {
    return absl::OkStatus();
  }
  if (file.st_uid == geteuid()) return absl::OkStatus();
  return absl::FailedPreconditionError(fmt::format(
      "{} belongs to user {}, who could not use files written by user {}; write as that user, or "
      "change the owner of the directory and all in it",
      Quote(path), file.st_uid, geteuid()));
}

}  // namespace

Directory::Directory(std::string path, File lock, rocksdb::Env* env)
    : path_(std::move(path)),
      lock_(std::move(lock)),
      env_(env != nullptr ? *env : *rocksdb::Env::Default()) {}

absl::StatusOr<Marker> Directory::ReadMarker(const std::string& path) {
  QS_ASSIGN_OR_RETURN(std::vector<std::string> names, ListNames(path));
  const bool has_data = std::ranges::any_of(names, DataNumberOf);
  absl::StatusOr<Marker> marker =
      absl::DataLossError(fmt::format("it has lost its file {}", Marker::kFileName));
  if (std::ranges::count(names, Marker::kFileName) > 0) {
    std::string text;
    QS_RETURN_IF_ERROR(
        ToStatus(rocksdb::ReadFileToString(rocksdb::Env::Default(), MarkerPath(path), &text)));
    marker = Marker::Decode(text);
  }
  if (marker.ok()) return marker;
  if (has_data || !absl::IsDataLoss(marker.status())) return Annotate(marker.status(), Quote(path));

  std::erase(names, "lost+found");  // The top of a fresh volume.
  std::erase(names, fmt::format("{}.tmp", Marker::kFileName));
  if (names.empty()) return absl::NotFoundError(fmt::format("no database at {}", Quote(path)));
  return absl::FailedPreconditionError(
      fmt::format("{} is not a qs directory: it holds {}; choose an empty one", Quote(path),
                  Quote(names.front())));
}

// RocksDB's own lock lets one process open a database twice. flock does not.
absl::StatusOr<std::unique_ptr<Directory>> Directory::Lock(const std::string& path,
                                                           rocksdb::Env* env,
                                                           absl::Duration timeout) {
  std::error_code error;
  const fs::path absolute = fs::canonical(path, error);  // The host may change its directory.
  if (error) return FileError("open", path, error);
  absl::StatusOr<File> lock = File::Open(absolute, O_RDONLY | O_DIRECTORY);
  absl::Status locked = lock.ok() ? lock->TryLock() : lock.status();
  // It polls, because a flock that blocks cannot time out.
  for (const Deadline deadline = Deadline::After(timeout);
       lock.ok() && absl::IsAborted(locked) && !deadline.passed(); locked = lock->TryLock()) {
    absl::SleepFor(absl::Milliseconds(5));
  }
  if (locked.ok())
    return std::unique_ptr<Directory>(new Directory(absolute, *std::move(lock), env));
  if (!absl::IsAborted(locked)) return StorageError(locked);
  return absl::FailedPreconditionError(
      fmt::format("{} is in use by another node, in this process or another", Quote(path)));
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Inspect(const std::string& path,
                                                              std::optional<Role> role,
                                                              absl::Duration lock_timeout) {
  QS_RETURN_IF_ERROR(ReadMarker(path).status());
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Lock(path, nullptr, lock_timeout));
  QS_ASSIGN_OR_RETURN(const Marker marker, ReadMarker(path));
  directory->read_only_ = true;
  QS_RETURN_IF_ERROR(directory->Adopt(marker, role.value_or(marker.role)));
  return directory;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Open(const std::string& path, Role role,
                                                           rocksdb::Env* env,
                                                           absl::Duration lock_timeout) {
  if (path.empty()) return absl::InvalidArgumentError("dir is empty; name a directory");
  std::error_code error;
  QS_RETURN_IF_ERROR(CreateDurably(fs::absolute(path, error)));
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Lock(path, env, lock_timeout));
  QS_RETURN_IF_ERROR(CheckOwner(path));
  const absl::StatusOr<Marker> marker = ReadMarker(path);
  if (absl::IsNotFound(marker.status())) {
    QS_RETURN_IF_ERROR(directory->Commit({role, 0}));
  } else if (absl::IsDataLoss(marker.status())) {
    QS_RETURN_IF_ERROR(directory->Adopt({role, 0}, role));
    directory->damage_ = marker.status();
  } else {
    QS_RETURN_IF_ERROR(marker.status());
    QS_RETURN_IF_ERROR(directory->Adopt(*marker, role));
  }
  return directory;
}

absl::Status Directory::Adopt(const Marker& marker, Role role) {
  if (marker.role != role) {
    const bool promotable = marker.role == Role::kReplica && role == Role::kRoot;
    return absl::FailedPreconditionError(
        fmt::format("{} belongs to a {}, not a {}{}", Quote(path_), RoleName(marker.role),
                    RoleName(role), promotable ? "; promote it to make it a root" : ""));
  }
  marker_ = marker;
  QS_ASSIGN_OR_RETURN(const std::vector<uint64_t> numbers, DataNumbers());
  last_number_ = std::max(marker.data, numbers.empty() ? 0 : numbers.back());
  if (marker.data != 0 && std::ranges::count(numbers, marker.data) == 0) {
    damage_ =
        absl::DataLossError(fmt::format("{} has lost its data.{}", Quote(path_), marker.data));
  } else if (marker.data == 0 &&
             std::ranges::any_of(numbers, [this](uint64_t n) { return HoldsWrites(n); })) {
    damage_ =
        absl::DataLossError(fmt::format("{} holds data that its file {} does not name: a copy was "
                                        "cut short, or that file is damaged",
                                        Quote(path_), Marker::kFileName));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Create(const std::string& path, Role role) {
  const absl::StatusOr<Marker> marker = ReadMarker(path);
  if (marker.ok() ? marker->data != 0 : absl::IsDataLoss(marker.status())) {
    return absl::FailedPreconditionError(
        fmt::format("{} is not empty: it holds a database", Quote(path)));
  }
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Open(path, role, nullptr));
  directory->RemoveLeftovers();
  directory->damage_ = absl::OkStatus();
  return directory;
}

absl::Status Directory::Commit(Marker marker) {
  marker.format = std::max(marker.format, marker_.format);
  // The data directory's name must be durable before the marker points at it. Both syncs use the
  // lock's descriptor, so that a shortage of descriptors cannot fail the last step.
  QS_RETURN_IF_ERROR(StorageError(lock_.Sync()));
  const std::string temporary = MarkerPath(path_) + ".tmp";
  QS_RETURN_IF_ERROR(ToStatus(
      rocksdb::WriteStringToFile(&env_, marker.Encode(), temporary, /*should_sync=*/true)));
  // Even a rename that fails may have taken effect.
  const absl::Status renamed = ToStatus(env_.RenameFile(temporary, MarkerPath(path_)));
  absl::Status status = renamed.ok() ? StorageError(lock_.Sync()) : renamed;
  MutexLock lock(mu_);
  if (status.ok()) in_doubt_.clear();
  if (!status.ok() && marker.data != marker_.data) {
    in_doubt_.push_back(marker.data);
  } else if (renamed.ok()) {
    marker_ = marker;
  }
  return status;
}

bool Directory::marker_in_doubt() const {
  MutexLock lock(mu_);
  return !in_doubt_.empty();
}

void Directory::AddMarkerChecksum() {
  std::error_code error;
  if (fs::file_size(MarkerPath(path_), error) < marker_.Encode().size()) {
    Commit(marker_).IgnoreError();
  }
}

void Directory::Abandon() {
  RemoveData(marker_.data);
  for (const std::string& name : ListNames(path_).value_or(std::vector<std::string>())) {
    if (name.ends_with(".hint")) RemoveHint(path_ + "/" + name);
  }
  env_.DeleteFile(MarkerPath(path_)).PermitUncheckedError();
}

uint64_t Directory::UsedBytes() const {
  uint64_t total = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator it(path_, fs::directory_options::skip_permission_denied,
                                           error);
       it != fs::recursive_directory_iterator(); it.increment(error)) {
    // Other folders may be other databases.
    if (it.depth() == 0 && DataNumberOf(it->path().filename().native()) == 0)
      it.disable_recursion_pending();
    std::error_code not_a_file;  // Or deleted since it was listed.
    const uint64_t size = it->file_size(not_a_file);
    if (!not_a_file) total += size;
  }
  return total;
}

absl::StatusOr<uint64_t> Directory::FreeBytes() const {
  uint64_t bytes = 0;
  QS_RETURN_IF_ERROR(ToStatus(env_.GetFreeSpace(path_, &bytes)));
  return bytes;
}

absl::StatusOr<Directory::Space> Directory::space() const {
  struct statvfs volume {};
  if (fstatvfs(lock_.descriptor(), &volume) != 0) return FileError("measure", path_);
  return Space{volume.f_blocks * volume.f_frsize, volume.f_bavail * volume.f_frsize};
}

}  // namespace qs::internal
