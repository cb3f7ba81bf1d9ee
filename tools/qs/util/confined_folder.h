// Changing files below a folder without ever leaving it.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "util/descriptor.h"

namespace qs::program {

// Paths are relative, and must have no part "..". A call that changes something opens each part in
// turn and follows no symbolic link, so a link that somebody put here cannot redirect it.
class ConfinedFolder {
 public:
  static absl::StatusOr<ConfinedFolder> Open(const std::string& path);
  absl::StatusOr<ConfinedFolder> OpenBelow(const std::string& path) const;

  // Creates the folders on the way. It replaces a file and never changes one, since that may have
  // readers and other names. AlreadyExists if a folder is at `path`, or something else on the way.
  absl::Status Write(const std::string& path, std::string_view content) const;
  // Gives the file at `path` in `from`, if there is one, the same path here.
  absl::Status LinkIfFile(const ConfinedFolder& from, const std::string& path) const;
  // Removes the file or link at `path`, if there is one, and then the folders that this empties.
  absl::Status Remove(const std::string& path) const;
  absl::Status SyncIfPresent(const std::string& path) const;

  bool Has(const std::string& path) const;
  // Empty if `name` is no symbolic link.
  std::string ReadLink(const std::string& name) const;
  int fd() const { return fd_.get(); }

 private:
  absl::Status Error(std::string_view verb, std::string_view path) const;

  Descriptor fd_;
  std::string path_;  // For messages.
};

}  // namespace qs::program
