// Writing a file so that it appears complete or not at all.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace qs::program {

// A name beside `path` under which to build it, and which no other process will choose.
std::string PartialName(const std::filesystem::path& path);

// Renames `from`, and returns once a power cut cannot undo that.
absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);

// Is written under a temporary name beside its path, and removed unless it is committed. A file
// that it replaces passes on its permissions. A new one is for its owner only, as a database is.
class WholeFile {
 public:
  // Follows a symbolic link, and refuses a path that holds anything but a regular file.
  static absl::StatusOr<std::unique_ptr<WholeFile>> Create(const std::string& path);
  WholeFile(const WholeFile&) = delete;
  WholeFile& operator=(const WholeFile&) = delete;
  ~WholeFile();

  absl::Status Write(std::string_view data);
  absl::Status Commit();

 private:
  WholeFile() = default;
  absl::Status WriteError() const;

  std::filesystem::path path_;
  std::string temporary_;
  std::FILE* stream_ = nullptr;
};

}  // namespace qs::program
