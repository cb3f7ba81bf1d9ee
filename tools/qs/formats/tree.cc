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

bool IsVersionControl(const fs::path& name) {
  return name == ".git" || name == ".hg" || name == ".svn";
}

// Neither path may have links.
bool IsWithin(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

class TreeReader {
 public:
  TreeReader(fs::path top, fs::path database, const RecordVisitor& visit, const NoteVisitor& note)
      : top_(std::move(top)), database_(std::move(database)), visit_(visit), note_(note) {}

  absl::Status Read(fs::path path, const std::string& key, size_t depth) {
    std::error_code error;
    if (fs::is_symlink(path, error)) {
      QS_ASSIGN_OR_RETURN(path, Follow(path));
    }
    if (!database_.empty() && IsWithin(path, database_)) {
      note_(fmt::format("left out {}, which is the database's own", path.string()));
      return absl::OkStatus();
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
    if (!IsWithin(target, top_)) {
      return Invalid("the link {} leads outside {}", link.string(), top_.string());
    }
    const fs::path below = target.lexically_relative(top_);
    if (std::any_of(below.begin(), below.end(), IsVersionControl)) {
      return Invalid("the link {} leads to {}, which belongs to version control", link.string(),
                     below.string());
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
      if (IsVersionControl(name)) continue;
      QS_RETURN_IF_ERROR(Read(folder / name, prefix + name, depth + 1));
    }
    return absl::OkStatus();
  }

  fs::path top_;       // Without links, as are the paths in `visited_`.
  fs::path database_;  // Empty unless it lies below `top_`.
  const RecordVisitor& visit_;
  const NoteVisitor& note_;
  std::set<fs::path> visited_;
};

}  // namespace

absl::Status ReadTree(const std::string& dir, const std::string& database_dir,
                      const RecordVisitor& visit, const NoteVisitor& note) {
  std::error_code error;
  const fs::path top = fs::canonical(dir, error);
  if (error) return Invalid("cannot read {}: {}", dir, error.message());
  fs::path database = fs::canonical(database_dir, error);  // Empty if there is none yet.
  if (database == top) return Invalid("{} is the database's own directory", dir);
  if (!IsWithin(database, top)) database.clear();
  TreeReader reader(top, std::move(database), visit, note);
  const fs::path link = top / kCurrentSetLink;
  const fs::path set = fs::read_symlink(link, error);
  if (error) return reader.Read(top, "", 0);
  QS_RETURN_IF_ERROR(reader.Read(link, "", 0));
  // A set that has been replaced loses its files, which would look like keys that are gone.
  if (fs::read_symlink(link, error) == set) return absl::OkStatus();
  return absl::AbortedError(fmt::format("{} changed while it was read", dir));
}

}  // namespace qs::program
