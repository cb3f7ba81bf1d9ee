// A directory's data directories: finding, copying and removing them.
#include <rocksdb/env.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <utility>

#include "lib/storage/directory.h"
#include "lib/storage/engine.h"
#include "lib/storage/files.h"
#include "lib/storage/reached_hint.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDataPrefix = "data.";

std::vector<std::string> NamesIn(const std::string& path) {
  return ListNames(path).value_or(std::vector<std::string>());
}

// A crash may leave the marker, a hint, one of RocksDB's small files or a backup's data directory
// under its temporary name. A power cut may bring back that of a table which a resync has loaded.
// Outside the data directory, any other name may be the user's.
void RemoveUnfinished(const std::string& path, bool is_data) {
  for (const std::string& name : NamesIn(path)) {
    const std::string stem = fs::path(name).stem();
    if ((is_data && (name.ends_with(".dbtmp") || name.ends_with(".load"))) ||
        (name.ends_with(".tmp") && (stem == Marker::kFileName || stem.ends_with(".hint") ||
                                    Directory::DataNumberOf(stem) != 0))) {
      std::error_code ignored;
      fs::remove_all(fs::path(path) / name, ignored);
    }
  }
}

}  // namespace

uint64_t Directory::DataNumberOf(std::string_view name) {
  if (!name.starts_with(kDataPrefix)) return 0;
  uint64_t number = 0;
  const char* const end = name.data() + name.size();
  return std::from_chars(name.data() + kDataPrefix.size(), end, number).ptr == end ? number : 0;
}

std::string Directory::DataPath(uint64_t number) const {
  return fmt::format("{}/{}{}", path_, kDataPrefix, number);
}

absl::StatusOr<std::vector<uint64_t>> Directory::DataNumbers() const {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(path_));
  std::vector<uint64_t> numbers(names.size());
  std::ranges::transform(names, numbers.begin(), DataNumberOf);
  std::erase(numbers, 0);
  std::ranges::sort(numbers);
  return numbers;
}

absl::StatusOr<SyncedState> Directory::Synced(uint64_t number) const {
  QS_ASSIGN_OR_RETURN(SyncedState synced, SyncedState::Load(env_, DataPath(number)));
  const ReachedPosition hinted = LoadReachedHint(*this, number);
  if (synced.reached_position.Below(hinted)) synced.reached_position = hinted;
  return synced;
}

bool Directory::HoldsWrites(uint64_t number) const {
  return Synced(number).value_or(SyncedState()).reached_position.index > 0 ||
         std::ranges::any_of(NamesIn(DataPath(number)),
                             [](const std::string& name) { return name.ends_with(".sst"); });
}

absl::StatusOr<Directory::Newest> Directory::FindNewestData() const {
  QS_ASSIGN_OR_RETURN(const std::vector<uint64_t> numbers, DataNumbers());
  Newest newest;
  for (const uint64_t number : numbers) {
    QS_ASSIGN_OR_RETURN(const SyncedState synced, Synced(number));
    const bool first_or_current = newest.number == 0 || number == marker_.data;
    if (newest.reached_position.Below(synced.reached_position) ||
        (first_or_current && !synced.reached_position.Below(newest.reached_position))) {
      newest = {number, synced.reached_position};
    }
  }
  return newest;
}

// Replaced data may have the higher number, after a reopening during a resync, and may be empty. So
// it cannot be told from an unfinished snapshot, which counts too.
bool Directory::HasReplacedData() const {
  const absl::StatusOr<std::vector<uint64_t>> numbers = DataNumbers();
  return !numbers.ok() || std::ranges::any_of(*numbers, [this](uint64_t number) {
    return number != marker_.data && !env_.FileExists(DataPath(number) + "/CURRENT").IsNotFound();
  });
}

// Deletes through env_, so that a test's simulated crash stops the removal too.
bool Directory::TryRemoveData(uint64_t number) const {
  const std::string path = DataPath(number);
  std::vector<std::string> names;
  env_.GetChildren(path, &names).PermitUncheckedError();
  for (const std::string& name : names) {
    env_.DeleteFile(fmt::format("{}/{}", path, name)).PermitUncheckedError();
  }
  return env_.DeleteDir(path).ok() || env_.FileExists(path).IsNotFound();
}

bool Directory::InDoubt(uint64_t number) const {
  MutexLock lock(mu_);
  return std::ranges::count(in_doubt_, number) > 0;
}

void Directory::RemoveData(uint64_t number) const {
  if (!InDoubt(number) && TryRemoveData(number)) return;
  MutexLock lock(mu_);
  unremoved_.push_back(number);
}

void Directory::RetryRemovals() const {
  std::vector<uint64_t> numbers;
  {
    MutexLock lock(mu_);
    numbers.swap(unremoved_);
  }
  for (const uint64_t number : numbers) RemoveData(number);
}

void Directory::RemoveLeftovers(uint64_t kept) const {
  if (read_only_) return;
  for (const uint64_t number : DataNumbers().value_or(std::vector<uint64_t>())) {
    if (number != marker_.data && number != kept) RemoveData(number);
  }
  RemoveUnfinished(path_, /*is_data=*/false);
  RemoveUnfinished(DataPath(marker_.data), /*is_data=*/true);
}

void Directory::Retire(uint64_t number) const {
  env_.DeleteFile(DataPath(number) + "/CURRENT").PermitUncheckedError();
}

absl::Status Directory::LinkData(uint64_t from, uint64_t to) const {
  std::vector<std::string> names;
  QS_RETURN_IF_ERROR(ToStatus(env_.GetChildren(DataPath(from), &names)));
  QS_RETURN_IF_ERROR(ToStatus(env_.CreateDirIfMissing(DataPath(to))));
  for (const std::string& name : names) {
    if (name == "LOCK" || name == SyncRecord::kFileName || name.ends_with("tmp")) continue;
    const std::string file = fmt::format("{}/{}", DataPath(from), name);
    const rocksdb::Status linked = env_.LinkFile(file, fmt::format("{}/{}", DataPath(to), name));
    // RocksDB may have deleted an obsolete file since it was listed.
    if (!linked.ok() && !env_.FileExists(file).IsNotFound()) return ToStatus(linked);
  }
  return absl::OkStatus();
}

absl::Status Directory::CopyData(const Directory& source, uint64_t number) const {
  const std::string from = source.DataPath(source.marker_.data);
  const std::string to = DataPath(number);
  QS_RETURN_IF_ERROR(CreateDurably(to));
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(from));
  for (const std::string& name : names) {
    const fs::path copy = fs::path(to) / name;
    std::error_code error;
    fs::copy_file(fs::path(from) / name, copy, error);
    if (!error) fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add, error);
    if (error) return FileError("copy", fs::path(from) / name, error);
    QS_RETURN_IF_ERROR(SyncPath(copy));
  }
  return SyncPath(to);
}

}  // namespace qs::internal
