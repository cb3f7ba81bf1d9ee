// What syncs have made durable in a directory tree, and what a power cut may do to the rest.
// disk.h states the model.
#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "tests/campaign/dice.h"

namespace qs::campaign {

// It knows files by their inodes, so it need not be told of creations, renames, links or deletions:
// they are the difference between a directory as it is and as it was last synced. Not thread-safe.
class DurableState {
 public:
  // All that is in `dir` now counts as synced. It may be missing.
  explicit DurableState(const std::string& dir);

  // The file or directory was synced.
  void NoteSynced(const std::string& path);
  // Some of the file's bytes are about to be replaced.
  void NoteOverwrite(const std::string& path);

  // Copies `dir` to `to`, and returns the state of the copy, in which the same things are unsynced.
  std::shared_ptr<DurableState> Copy(const std::string& dir, const std::string& to);
  // Writes to `to` what a power cut might leave of `dir`.
  void CutPower(const std::string& dir, const std::string& to, Dice& dice);

 private:
  struct Inode;
  using InodePtr = std::shared_ptr<Inode>;
  using Entries = std::map<std::string, InodePtr>;
  using Paths = std::map<InodePtr, std::string>;

  DurableState() = default;

  // Null if there is no file or directory at `path`.
  InodePtr Find(const std::string& path);
  Entries List(const Inode& directory);
  void Sync(Inode& inode, bool recursive);
  Entries SurvivingEntries(const Inode& directory, Dice& dice);
  // Writes `inode` and all below it to `to`, as after a power cut if there are `dice`.
  void Write(const InodePtr& inode, const std::string& to, Dice* dice, Paths& written);

  std::map<std::pair<dev_t, ino_t>, InodePtr> inodes_;
};

}  // namespace qs::campaign
