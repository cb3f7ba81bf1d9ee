// The file operations that a directory archive and the read cache share. An error that may
// pass by itself, such as a want of descriptors, is Unavailable.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qs::internal {

struct FileInfo {
  std::string name;
  uint64_t size = 0;
  absl::Time modified;
};

class File {
 public:
  // `flags` as for open(2). NotFound if it is missing.
  static absl::StatusOr<File> Open(const std::string& path, int flags);
  // An empty one that has no name and no disk.
  static absl::StatusOr<File> InMemory();
  File(File&& other) noexcept : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)) {}
  ~File();

  absl::StatusOr<FileInfo> Info() const;
  // Less than `length` only at the end of the file.
  absl::StatusOr<std::string> Read(uint64_t offset, uint64_t length) const;
  absl::Status Write(std::string_view bytes) const;
  absl::Status Sync() const;
  // Until this is destroyed. Aborted if another holds the lock.
  absl::Status TryLock() const;
  void Touch() const;
  int descriptor() const { return fd_; }

 private:
  File(std::string path, int fd) : path_(std::move(path)), fd_(fd) {}

  std::string path_;
  int fd_;
};

// With its parents, durably.
absl::Status CreateFolder(const std::string& path);
// The regular files whose names start with `prefix`: all of them, or an error.
absl::StatusOr<std::vector<FileInfo>> ListFiles(const std::string& folder,
                                                std::string_view prefix = "");
// As ListFiles, with those in the folders below as FOLDER/NAME. `folder` ends with a slash.
absl::StatusOr<std::vector<FileInfo>> ListFilesBelow(const std::string& folder,
                                                     std::string_view prefix);
// Atomically and durably, by way of NAME.tmp.
absl::Status ReplaceFile(const std::string& folder, const std::string& name,
                         std::string_view bytes);
// A missing file is no error.
absl::Status RemoveFile(const std::string& path);

}  // namespace qs::internal
