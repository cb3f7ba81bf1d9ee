// Plain file operations, with errors that name the file.
#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/status/statusor.h"

namespace qs::internal {

std::error_code LastError();
absl::Status FileError(std::string_view action, const std::string& path,
                       std::error_code error = LastError());

// A missing directory is empty.
absl::StatusOr<std::vector<std::string>> ListNames(const std::string& path);
absl::Status SyncPath(const std::string& path);
// Each new directory is synced into its parent, or a power cut could take the database with it.
// The last is its owner's alone, since its files would give away what tokens protect.
absl::Status CreateDurably(const std::string& path, mode_t mode = S_IRWXU);

}  // namespace qs::internal
