// The file operations of lib/util/files.h, with storage's error codes.
#pragma once

#include <system_error>

#include "lib/util/files.h"
#include "lib/util/status.h"

namespace qs::internal {

// To storage's callers NotFound means "no database here", and Unavailable "try another node".
// A failed file operation means neither. A fault that may pass is reported as RocksDB's are.
inline absl::Status StorageError(const absl::Status& status) {
  if (absl::IsUnavailable(status)) return absl::InternalError("storage failed: " + Message(status));
  return absl::IsNotFound(status) ? absl::FailedPreconditionError(status.message()) : status;
}

inline absl::Status FileError(std::string_view action, const std::string& path,
                              std::error_code error = {errno, std::generic_category()}) {
  return StorageError(ErrnoError(action, path, error.value()));
}

inline absl::StatusOr<std::vector<std::string>> ListNames(const std::string& path) {
  absl::StatusOr<std::vector<std::string>> names = ListFolder(path);
  return names.ok() ? std::move(names) : StorageError(names.status());
}

inline absl::Status SyncPath(const std::string& path) { return StorageError(SyncFile(path)); }

// Only its owner may enter the directory, since its files would give away what tokens protect.
inline absl::Status CreateDurably(const std::string& path) {
  return StorageError(CreateFolder(path, S_IRWXU));
}

}  // namespace qs::internal
