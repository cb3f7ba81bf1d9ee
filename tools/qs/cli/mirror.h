// A directory that shows the keys under a prefix as files.
//
// It is laid out as Kubernetes lays out a ConfigMap, so that one rename changes every file:
//
//   DIR/..qs-export      says that qs made DIR, and is locked while qs writes there
//   DIR/..set-1f3a/      a whole set of files
//   DIR/..data           a link to the current set
//   DIR/NAME             a link to ..data/NAME, for each name at the top of that set
//
// Two sets take turns. The next one is the one before the current, brought up to date with hard
// links, so a change writes in proportion to its own size and not to the prefix's.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "util/confined_folder.h"
#include "util/removed_names.h"

namespace qs::program {

class Mirror {
 public:
  // A file's path is its key without the part of `prefix` up to the last slash. `dir` must be
  // missing, empty or an earlier mirror. The next set starts empty.
  static absl::StatusOr<std::unique_ptr<Mirror>> Open(const std::string& dir,
                                                      std::string_view prefix);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  // Leaves only the current set.
  ~Mirror();

  // These two change the next set, which no reader sees yet. A null `value` removes the key.
  absl::Status Set(const std::string& key, const std::string* value);
  absl::Status Clear();

  // Makes the next set the current one, and returns false if it would be the same. While one of its
  // keys cannot be a file, this fails with InvalidArgument, and while something else in DIR has the
  // name of a link, with AlreadyExists. After either it can be called again.
  absl::StatusOr<bool> Publish();

 private:
  struct FileSet {
    std::string name;
    ConfinedFolder folder;
  };

  Mirror(std::string dir, size_t hidden_bytes);
  absl::Status Claim();
  absl::Status BeginNextSet();
  // InvalidArgument if the key cannot be a file.
  absl::Status Place(const std::string& key, const std::string& value);
  // Makes the links that are missing, which somebody may also have removed.
  absl::Status LinkNames();
  absl::Status SyncNextSet();
  // Removes every set but the current one, and the links that lead nowhere.
  absl::Status Sweep();
  bool IsOwnLink(const std::string& name) const;

  std::string dir_;
  size_t hidden_bytes_;  // How many bytes at the start of each key are not part of its path.
  ConfinedFolder top_;
  Descriptor lock_;
  // Each is unopened until this process has made it.
  FileSet current_;
  FileSet next_;
  bool begun_ = false;  // `next_` has caught up with `current_`.
  // The paths that the last publication changed, which `next_` has to copy from `current_`.
  std::set<std::string> behind_;
  // The paths that have changed in `next_` since that publication.
  std::set<std::string> changed_;
  // The names at the top of `next_` as of the last Publish. Each needs a link in DIR.
  std::set<std::string> names_;
  // The names whose links may be missing. Checking every link for each change would make a small
  // change cost as much as the whole prefix has names.
  std::set<std::string> unchecked_;
  RemovedNames removed_;
  // Keys that cannot be files at present, with their values.
  std::map<std::string, std::string> unplaced_;
};

}  // namespace qs::program
