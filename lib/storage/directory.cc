#include "lib/storage/directory.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <vector>

#include "lib/base/status.h"
#include "lib/storage/engine.h"

namespace qs::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMarkerName = "QS";
constexpr std::string_view kDataPrefix = "data.";

absl::Status FileError(std::string_view action, const std::string& path, std::error_code error) {
  const bool full = error == std::errc::no_space_on_device;
  return {full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kFailedPrecondition,
          fmt::format("cannot {} {}: {}", action, Quote(path), error.message())};
}

std::error_code LastError() { return {errno, std::generic_category()}; }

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

absl::Status Sync(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return FileError("open", path, LastError());
  absl::Status status = fsync(fd) == 0 ? absl::OkStatus() : FileError("sync", path, LastError());
  close(fd);
  return status;
}

// Each new directory is synced into its parent, or a power cut could take the database with it.
// The last is its owner's alone, since its files would give away what tokens protect.
absl::Status CreateDurably(const fs::path& path, mode_t mode = S_IRWXU) {
  std::error_code error;
  if (fs::exists(path, error) || !path.has_relative_path()) return absl::OkStatus();
  if (!path.has_filename()) return CreateDurably(path.parent_path(), mode);  // It ends in a slash.
  QS_RETURN_IF_ERROR(CreateDurably(path.parent_path(), ACCESSPERMS));
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST)
    return FileError("create", path, LastError());
  return Sync(path.parent_path());
}

absl::StatusOr<Directory::Marker> ParseMarker(const std::string& path) {
  std::ifstream file(fs::path(path) / kMarkerName);
  if (!file) return FileError("read", fs::path(path) / kMarkerName, LastError());
  std::string format_label, role_label, role, data_label;
  uint64_t format = 0;
  uint64_t data = 0;
  file >> format_label >> format >> role_label >> role >> data_label >> data;
  if (format_label == "format" && format > Directory::kFormatVersion) {
    return absl::FailedPreconditionError(
        fmt::format("{} has format version {}, newer than the {} that this qs reads; upgrade qs",
                    Quote(path), format, Directory::kFormatVersion));
  }
  const bool complete = !file.fail();
  std::string etcd_label;
  uint64_t etcd = 0;
  file >> etcd_label >> etcd;
  for (const Role known : {Role::kRoot, Role::kReplica, Role::kProxy}) {
    if (complete && format_label == "format" && format > 0 && role == RoleName(known) &&
        (etcd_label != "etcd" || etcd != 0)) {
      return Directory::Marker{known, data, etcd_label == "etcd" ? etcd : 0};
    }
  }
  return absl::FailedPreconditionError(
      fmt::format("{} is not a qs directory, or its file {} is damaged", Quote(path), kMarkerName));
}

// A crash may leave the marker, a hint or one of RocksDB's small files under its temporary name.
void RemoveUnfinishedFiles(const std::string& path) {
  for (const std::string& name : ListNames(path).value_or(std::vector<std::string>())) {
    if (name == fmt::format("{}.tmp", kMarkerName) || name.ends_with(".hint.tmp") ||
        name.ends_with(".dbtmp")) {
      std::error_code ignored;
      fs::remove(fs::path(path) / name, ignored);
    }
  }
}

}  // namespace

Directory::Directory(std::string path, int lock, rocksdb::Env* env)
    : path_(std::move(path)), lock_(lock), env_(env != nullptr ? *env : *rocksdb::Env::Default()) {}

// Unlocks explicitly, since a child that the host has forked may share the descriptor.
Directory::~Directory() {
  flock(lock_, LOCK_UN);
  close(lock_);
}

absl::StatusOr<Directory::Marker> Directory::ReadMarker(const std::string& path) {
  QS_ASSIGN_OR_RETURN(std::vector<std::string> names, ListNames(path));
  if (std::erase(names, kMarkerName) > 0) return ParseMarker(path);
  std::erase(names, "lost+found");  // The top of a fresh volume.
  std::erase(names, fmt::format("{}.tmp", kMarkerName));
  if (names.empty()) return absl::NotFoundError(fmt::format("no database at {}", Quote(path)));
  return absl::FailedPreconditionError(
      fmt::format("{} is not a qs directory: it holds {}; choose an empty one", Quote(path),
                  Quote(names.front())));
}

// RocksDB's own lock lets one process open a database twice. flock does not.
absl::StatusOr<std::unique_ptr<Directory>> Directory::Lock(const std::string& path,
                                                           rocksdb::Env* env) {
  std::error_code error;
  const fs::path absolute = fs::canonical(path, error);  // The host may change its directory.
  if (error) return FileError("open", path, error);
  const int fd = open(absolute.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return FileError("open", path, LastError());
  std::unique_ptr<Directory> directory(new Directory(absolute, fd, env));
  if (flock(fd, LOCK_EX | LOCK_NB) == 0) return directory;
  if (errno != EWOULDBLOCK) return FileError("lock", path, LastError());
  return absl::FailedPreconditionError(
      fmt::format("{} is in use by another node, in this process or another", Quote(path)));
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Inspect(const std::string& path) {
  QS_RETURN_IF_ERROR(ReadMarker(path).status());
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Lock(path, nullptr));
  QS_ASSIGN_OR_RETURN(directory->marker_, ReadMarker(path));
  return directory;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Open(const std::string& path, Role role,
                                                           rocksdb::Env* env) {
  if (path.empty()) return absl::InvalidArgumentError("dir is empty; name a directory");
  std::error_code error;
  QS_RETURN_IF_ERROR(CreateDurably(fs::absolute(path, error)));
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, Lock(path, env));
  const absl::StatusOr<Marker> marker = ReadMarker(path);
  if (absl::IsNotFound(marker.status())) {
    QS_RETURN_IF_ERROR(directory->Commit({role, 0}));
    return directory;
  }
  QS_RETURN_IF_ERROR(marker.status());
  if (marker->role != role) {
    const bool promotable = marker->role == Role::kReplica && role == Role::kRoot;
    return absl::FailedPreconditionError(
        fmt::format("{} belongs to a {}, not a {}{}", Quote(path), RoleName(marker->role),
                    RoleName(role), promotable ? "; promote it to make it a root" : ""));
  }
  directory->marker_ = *marker;
  directory->last_number_ = marker->data;

  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(path));
  const std::string current = fmt::format("{}{}", kDataPrefix, marker->data);
  if (marker->data != 0 && std::find(names.begin(), names.end(), current) == names.end()) {
    return absl::DataLossError(fmt::format("{} has lost its {}", Quote(path), current));
  }
  for (const std::string& name : names) {
    // Only data.N and the data.N.tmp of a backup: an operator's data.1.copy is not ours.
    std::string_view number = name;
    if (number.ends_with(".tmp")) number.remove_suffix(4);
    if (name == current || !number.starts_with(kDataPrefix)) continue;
    number.remove_prefix(kDataPrefix.size());
    if (!number.empty() && number.find_first_not_of("0123456789") == std::string_view::npos) {
      fs::remove_all(fs::path(path) / name, error);
    }
  }
  RemoveUnfinishedFiles(path);
  RemoveUnfinishedFiles(fs::path(path) / current);
  return directory;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Create(const std::string& path, Role role) {
  const absl::StatusOr<Marker> marker = ReadMarker(path);
  if (marker.ok() && marker->data != 0) {
    return absl::FailedPreconditionError(
        fmt::format("{} is not empty: it holds a database", Quote(path)));
  }
  return Open(path, role, nullptr);
}

std::string Directory::DataPath(uint64_t number) const {
  return fmt::format("{}/{}{}", path_, kDataPrefix, number);
}

absl::Status Directory::Commit(const Marker& marker) {
  QS_RETURN_IF_ERROR(Sync(path_));  // The data directory's name must be durable first.
  std::string text = fmt::format("format {}\nrole {}\ndata {}\n", kFormatVersion,
                                 RoleName(marker.role), marker.data);
  if (marker.etcd != 0) text += fmt::format("etcd {}\n", marker.etcd);
  const std::string file = fmt::format("{}/{}", path_, kMarkerName);
  const std::string temporary = file + ".tmp";
  QS_RETURN_IF_ERROR(
      ToStatus(rocksdb::WriteStringToFile(&env_, text, temporary, /*should_sync=*/true)));
  QS_RETURN_IF_ERROR(ToStatus(env_.RenameFile(temporary, file)));
  marker_ = marker;
  return Sync(path_);
}

void Directory::RemoveData(uint64_t number) const {
  // Through env_, so that a simulated crash stops this too. Open removes whatever is left.
  const std::string path = DataPath(number);
  std::vector<std::string> names;
  env_.GetChildren(path, &names).PermitUncheckedError();
  for (const std::string& name : names) {
    env_.DeleteFile(fmt::format("{}/{}", path, name)).PermitUncheckedError();
  }
  env_.DeleteDir(path).PermitUncheckedError();
}

void Directory::Abandon() {
  RemoveData(marker_.data);
  env_.DeleteFile(fmt::format("{}/{}", path_, kMarkerName)).PermitUncheckedError();
}

absl::Status Directory::CopyData(const Directory& source, uint64_t number) const {
  const std::string from = source.DataPath(source.marker_.data);
  const std::string to = DataPath(number);
  QS_RETURN_IF_ERROR(CreateDurably(to));
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(from));
  for (const std::string& name : names) {
    const fs::path copy = fs::path(to) / name;
    std::error_code error;
    fs::copy_file(fs::path(from) / name, copy, error);
    if (!error) fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add, error);
    if (error) return FileError("copy", fs::path(from) / name, error);
    QS_RETURN_IF_ERROR(Sync(copy));
  }
  return Sync(to);
}

uint64_t Directory::UsedBytes() const {
  uint64_t total = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator it(path_, fs::directory_options::skip_permission_denied,
                                           error);
       it != fs::recursive_directory_iterator(); it.increment(error)) {
    // Other folders may be other databases.
    if (it.depth() == 0 && !it->path().filename().native().starts_with(kDataPrefix))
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
  if (fstatvfs(lock_, &volume) != 0) return FileError("measure", path_, LastError());
  return Space{volume.f_blocks * volume.f_frsize, volume.f_bavail * volume.f_frsize};
}

}  // namespace qs::internal
