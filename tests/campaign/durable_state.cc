#include "tests/campaign/durable_state.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <set>
#include <system_error>
#include <vector>

#include "lib/util/descriptor.h"
#include "tests/campaign/damage.h"

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kSectorBytes = 512;
constexpr uint64_t kPageBytes = 4096;

// Makes the file at `path` lose some of what lies beyond `synced_bytes`, and gives some of its
// sectors the bytes that they had in one of the `older` versions.
void Tear(const std::string& path, uint64_t synced_bytes, const std::vector<std::string>& older,
          Dice& dice) {
  uint64_t size = fs::file_size(path);
  if (size > synced_bytes && !dice.OneIn(3)) {
    size = dice.OneIn(2) ? synced_bytes : dice.Between(synced_bytes, size);
    fs::resize_file(path, size);
  }
  const uint64_t unit = dice.OneIn(2) ? kSectorBytes : kPageBytes;
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const auto write = [&](uint64_t at, const std::string& bytes) {
    file.seekp(static_cast<std::streamoff>(at)) << bytes.substr(0, size - at);
  };
  for (uint64_t at = 0; !older.empty() && at < std::min(size, synced_bytes); at += unit) {
    const std::string& version = dice.Pick(older);
    if (at < version.size() && dice.OneIn(2)) write(at, version.substr(at, unit));
  }
  if (size <= synced_bytes || dice.OneIn(3)) return;
  const uint64_t one_in = dice.OneIn(2) ? 2 : 10;
  for (uint64_t at = synced_bytes; at < size; at += unit - at % unit) {
    if (dice.OneIn(one_in)) write(at, std::string(unit - at % unit, '\0'));
  }
}

}  // namespace

struct DurableState::Inode {
  // A path that leads to it even after it is deleted.
  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor->get()); }

  // This keeps a deleted file's contents, and keeps its number from being reused. A hard link would
  // too, but the library looks at how many links a table has.
  std::shared_ptr<const internal::Descriptor> descriptor;
  bool is_directory = false;
  Entries synced_entries = {};
  uint64_t synced_bytes = 0;
  // Some of the contents that it has had since its last sync, if it may be overwritten in place.
  std::vector<std::string> older = {};
};

DurableState::DurableState(const std::string& dir) {
  if (const InodePtr top = Find(dir)) Sync(*top, /*recursive=*/true);
}

DurableState::InodePtr DurableState::Find(const std::string& path) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0 || !(S_ISREG(info.st_mode) || S_ISDIR(info.st_mode))) {
    return nullptr;
  }
  if (const auto it = inodes_.find({info.st_dev, info.st_ino}); it != inodes_.end()) {
    return it->second;
  }
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0 && errno == ENOENT) return nullptr;
  if (fd < 0 || fstat(fd, &info) != 0)
    throw std::system_error(errno, std::generic_category(), path);
  const auto inode = std::make_shared<Inode>(
      Inode{std::make_shared<internal::Descriptor>(fd), S_ISDIR(info.st_mode)});
  return inodes_.try_emplace({info.st_dev, info.st_ino}, inode).first->second;
}

DurableState::Entries DurableState::List(const Inode& directory) {
  Entries entries;
  std::error_code deleted;
  for (fs::directory_iterator it(directory.path(), deleted), end; it != end;
       it.increment(deleted)) {
    if (InodePtr inode = Find(it->path())) entries[it->path().filename()] = std::move(inode);
  }
  return entries;
}

void DurableState::Sync(Inode& inode, bool recursive) {
  if (inode.is_directory) {
    inode.synced_entries = List(inode);
    if (!recursive) return;
    for (const auto& [name, child] : inode.synced_entries) Sync(*child, recursive);
    return;
  }
  inode.synced_bytes = fs::file_size(inode.path());
  inode.older.clear();
  // Code that uses the real file system does not announce its overwrites, so small files are kept.
  if (inode.synced_bytes <= kPageBytes) inode.older.push_back(ContentsOf(inode.path()));
}

void DurableState::NoteSynced(const std::string& path) {
  const InodePtr inode = Find(path);
  if (inode == nullptr) return;
  Sync(*inode, /*recursive=*/false);
  if (!inode->is_directory) return;
  // Closes the deleted files that no power cut can bring back any more.
  std::erase_if(inodes_, [](const auto& known) {
    return known.second.use_count() == 1 && fs::hard_link_count(known.second->path()) == 0;
  });
}

void DurableState::NoteOverwrite(const std::string& path) {
  constexpr size_t kMaxVersions = 8;
  const InodePtr inode = Find(path);
  if (inode == nullptr) return;
  // The synced version stays, with the latest ones.
  if (inode->older.size() == kMaxVersions) inode->older.erase(inode->older.begin() + 1);
  inode->older.push_back(ContentsOf(path));
}

DurableState::Entries DurableState::SurvivingEntries(const Inode& directory, Dice& dice) {
  Entries synced = directory.synced_entries;
  Entries current = List(directory);
  std::set<std::string> names;
  std::set<InodePtr> present;
  for (const auto& [name, inode] : current) {
    names.insert(name);
    present.insert(inode);
  }
  std::set<InodePtr> renamed;
  for (const auto& [name, inode] : synced) {
    names.insert(name);
    if (current[name] != inode && present.contains(inode)) renamed.insert(inode);
  }

  // In a quarter of the cuts the directory loses all its changes, and in another quarter none.
  const uint64_t style = dice.Below(4);
  const auto survives = [&] { return style < 2 ? style == 0 : dice.OneIn(2); };
  // Both ends of a rename share one fate, or a file that was synced could be left with no name.
  const bool renames_survive = survives();
  Entries entries;
  for (const std::string& name : names) {
    const InodePtr& before = synced[name];
    const InodePtr& after = current[name];
    const bool is_rename = renamed.contains(before) || renamed.contains(after);
    const InodePtr& inode = (is_rename ? renames_survive : survives()) ? after : before;
    if (inode != nullptr) entries[name] = inode;
  }
  return entries;
}

void DurableState::Write(const InodePtr& inode, const std::string& to, Dice* dice, Paths& written) {
  const auto [first, is_new] = written.try_emplace(inode, to);
  if (inode->is_directory) {
    fs::create_directory(to);
    for (const auto& [name, child] : dice ? SurvivingEntries(*inode, *dice) : List(*inode)) {
      Write(child, fs::path(to) / name, dice, written);
    }
    return;
  }
  if (!is_new) return fs::create_hard_link(first->second, to);
  // A table is synced once, when it is complete, and never changes again. Linking fails if it has
  // been deleted.
  const std::string from = inode->path();
  if (to.ends_with(".sst") && inode->synced_bytes > 0 &&
      inode->synced_bytes == fs::file_size(from) &&
      linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW) == 0) {
    return;
  }
  fs::copy_file(from, to);
  if (dice != nullptr) Tear(to, inode->synced_bytes, inode->older, *dice);
}

std::shared_ptr<DurableState> DurableState::Copy(const std::string& dir, const std::string& to) {
  std::shared_ptr<DurableState> copy(new DurableState());
  fs::create_directory(to);
  Paths written;
  if (const InodePtr top = Find(dir)) Write(top, to, nullptr, written);

  // A file that is deleted has no copy, so its twin reads from the original.
  std::map<InodePtr, InodePtr> twins;
  const std::function<InodePtr(const InodePtr&)> twin_of = [&](const InodePtr& inode) {
    InodePtr& twin = twins[inode];
    if (twin != nullptr) return twin;
    const auto path = written.find(inode);
    twin = path != written.end() ? copy->Find(path->second) : std::make_shared<Inode>(*inode);
    twin->synced_bytes = inode->synced_bytes;
    twin->older = inode->older;
    for (const auto& [name, child] : inode->synced_entries) {
      twin->synced_entries[name] = twin_of(child);
    }
    return twin;
  };
  for (const auto& [inode, path] : written) twin_of(inode);
  return copy;
}

void DurableState::CutPower(const std::string& dir, const std::string& to, Dice& dice) {
  fs::create_directory(to);
  Paths written;
  if (const InodePtr top = Find(dir)) Write(top, to, &dice, written);
}

}  // namespace qs::campaign
