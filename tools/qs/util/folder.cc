#include "util/folder.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "util/status.h"

namespace qs::program {

absl::StatusOr<std::vector<std::string>> NamesIn(const std::string& folder) {
  namespace fs = std::filesystem;
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error); it != fs::directory_iterator();
       it.increment(error)) {
    if (it->path().filename() != "lost+found") names.push_back(it->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return Invalid("cannot list {}: {}", folder, error.message());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace qs::program
