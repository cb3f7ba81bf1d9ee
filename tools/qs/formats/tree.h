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
// control are left out, and so is `database_dir`, which may be empty. A symbolic link must lead to
// a place inside `dir`, and not into version control.
absl::Status ReadTree(const std::string& dir, const std::string& database_dir,
                      const RecordVisitor& visit, const NoteVisitor& note);

}  // namespace qs::program
