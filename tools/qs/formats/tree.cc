#include "formats/tree.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "qs/types.h"
#include "util/folder.h"
#include "util/io.h"
#include "util/status.h"

namespace qs::program {
namespace {

namespace fs = std::filesystem;

class TreeReader {
 public:
  TreeReader(fs::path top, const RecordVisitor& visit) : top_(std::move(top)), visit_(visit) {}

  absl::Status Read(fs::path path, const std::string& key, size_t depth) {
    std::error_code error;
    if (fs::is_symlink(path, error)) {
      QS_ASSIGN_OR_RETURN(path, Follow(path));
    }
    const fs::file_status status = fs::status(path, error);
    if (error) return Invalid("cannot read {}: {}", path.string(), error.message());
    if (fs::is_directory(status)) return ReadFolder(path, key.empty() ? "" : key + "/", depth);
    if (!fs::is_regular_file(status)) return Invalid("{} is no file or folder", path.string());
    QS_ASSIGN_OR_RETURN(const auto input, Input::Open(path));
    QS_ASSIGN_OR_RETURN(std::string value, input->ReadAll(kMaxValueBytes));
    value
        .shrink_to_fit();  // An import may hold many values, and each was read into a large buffer.
    return visit_({key, std::move(value)});
  }

 private:
  // A link in a checked-out repository must not publish a private file of this machine.
  absl::StatusOr<fs::path> Follow(const fs::path& link) const {
    std::error_code error;
    fs::path target = fs::canonical(link, error);
    if (error) return Invalid("cannot follow the link {}: {}", link.string(), error.message());
    if (std::mismatch(top_.begin(), top_.end(), target.begin(), target.end()).first != top_.end()) {
      return Invalid("the link {} leads outside {}", link.string(), top_.string());
    }
    return target;
  }

  absl::Status ReadFolder(const fs::path& folder, const std::string& prefix, size_t depth) {
    if (depth == kMaxNesting) {
      return Invalid("{} is nested more than {} deep", folder.string(), kMaxNesting);
    }
    // Links to folders could otherwise make a loop, or multiply the files without bound.
    if (!visited_.insert(folder).second) {
      return Invalid("a link leads to the folder {} a second time", folder.string());
    }
    QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
    for (const std::string& name : names) {
      if (name == ".git" || name == ".hg" || name == ".svn") continue;
      QS_RETURN_IF_ERROR(Read(folder / name, prefix + name, depth + 1));
    }
    return absl::OkStatus();
  }

  fs::path top_;  // Without links, as are the paths in `visited_`.
  const RecordVisitor& visit_;
  std::set<fs::path> visited_;
};

}  // namespace

absl::Status ReadTree(const std::string& dir, const RecordVisitor& visit) {
  std::error_code error;
  const fs::path top = fs::canonical(dir, error);
  if (error) return Invalid("cannot read {}: {}", dir, error.message());
  const fs::path link = top / kCurrentSetLink;
  const fs::path set = fs::read_symlink(link, error);
  if (error) return TreeReader(top, visit).Read(top, "", 0);
  QS_RETURN_IF_ERROR(TreeReader(top, visit).Read(link, "", 0));
  // A set that has been replaced loses its files, which would look like keys that are gone.
  if (fs::read_symlink(link, error) == set) return absl::OkStatus();
  return absl::AbortedError(fmt::format("{} changed while it was read", dir));
}

}  // namespace qs::program
