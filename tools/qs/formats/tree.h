// Reading a directory tree as records.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "formats/record.h"

namespace qs::program {

// In a folder that `qs export --to-dir` or Kubernetes keeps, the link to the current set of files.
inline constexpr std::string_view kCurrentSetLink = "..data";

// Each file's path below `dir` is a key, and its bytes are the value. The folders of version
// control are left out. A symbolic link must lead to a place inside `dir`.
absl::Status ReadTree(const std::string& dir, const RecordVisitor& visit);

}  // namespace qs::program
