// File operations outside RocksDB. Every error names the file. Its code is NotFound for a missing
// file, ResourceExhausted for a full disk, and Unavailable if a retry may help, as after a shortage
// of descriptors.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <sys/stat.h>
#include <cerrno>
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lib/util/descriptor.h"

namespace qs::internal {

// "cannot ACTION PATH: ...", for an errno.
absl::Status ErrnoError(std::string_view action, const std::string& path, int error = errno);

struct FileInfo {
  std::string name;
  uint64_t size = 0;
  absl::Time modified;
};

class File {
 public:
  // `flags` as for open(2).
  static absl::StatusOr<File> Open(const std::string& path, int flags);
  // An empty, anonymous file that lives in memory.
  static absl::StatusOr<File> InMemory();
  File(File&&) = default;
  ~File();

  absl::StatusOr<FileInfo> Info() const;
  // Less than `length` only at the end of the file.
  absl::StatusOr<std::string> Read(uint64_t offset, uint64_t length) const;
  absl::Status Write(std::string_view bytes) const;
  absl::Status Sync() const;
  // Takes an exclusive flock until this is destroyed. Aborted if it is held already.
  absl::Status TryLock() const;
  void Touch() const;
  int descriptor() const { return fd_.get(); }

 private:
  File(std::string path, int fd) : path_(std::move(path)), fd_(fd) {}

  std::string path_;
  Descriptor fd_;
};

// The first `max_bytes` of a regular file.
absl::StatusOr<std::string> ReadFilePrefix(const std::string& path, uint64_t max_bytes);
// Works on folders too.
absl::Status SyncFile(const std::string& path);
// Also creates missing parents; `mode` is for the last folder only. Each new folder is synced into
// its parent, or a power cut could remove it with all that it holds.
absl::Status CreateFolder(const std::string& path, mode_t mode = ACCESSPERMS);
// The names of all entries of a folder. A missing folder is empty.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path);
// The regular files whose names start with `prefix`, and with `nested` also those in the folders
// below, as FOLDER/NAME. `folder` ends with a slash.
absl::StatusOr<std::vector<FileInfo>> ListFiles(const std::string& folder,
                                                std::string_view prefix = "", bool nested = false);
// Atomically and durably, by way of NAME.tmp.
absl::Status ReplaceFile(const std::string& folder, const std::string& name,
                         std::string_view bytes);
// A missing file is no error.
absl::Status RemoveFile(const std::string& path);

}  // namespace qs::internal
