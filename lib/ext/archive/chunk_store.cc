#include "lib/ext/archive/chunk_store.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/numbers.h"
#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr const char* kMarkerName = "QS-CACHE";

std::string NameOf(uint64_t id) { return fmt::format("{:016x}", id); }

std::optional<uint64_t> IdOf(const std::string& name) {
  uint64_t id = 0;
  return absl::SimpleHexAtoi(name, &id) && NameOf(id) == name ? std::optional(id) : std::nullopt;
}

// Whether the file shows its folder to be a cache's. A saved CURRENT counts, in case the marker is
// lost.
bool MarksACache(const FileInfo& file) {
  const std::string_view saved = ChunkStore::kCurrentPrefix;
  return file.name == kMarkerName ||
         (file.name.starts_with(saved) && IdOf(file.name.substr(saved.size())));
}

// Seeded differently from the file's name, so that two keys with one name read as damage.
uint64_t ChecksumOf(std::string_view key, std::string_view bytes) {
  return Hash(bytes, Hash(key, 1));
}

uint64_t DiskBytes(uint64_t file_bytes) {
  constexpr uint64_t kBlockBytes = 4096;
  return (file_bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChunkStore>> ChunkStore::Open(const std::string& dir,
                                                             uint64_t limit_bytes) {
  if (dir.empty()) return absl::InvalidArgumentError("dir is empty; name a directory");
  std::error_code ignored;
  const std::string folder = std::filesystem::absolute(dir, ignored).string() + "/";
  QS_RETURN_IF_ERROR(CreateFolder(folder));
  QS_ASSIGN_OR_RETURN(std::vector<FileInfo> files, ListFiles(folder));
  if (!files.empty() && std::ranges::none_of(files, MarksACache)) {
    return absl::FailedPreconditionError(
        fmt::format("{} is not a cache's directory: it holds {}; choose an empty one", Quote(dir),
                    Quote(files[0].name)));
  }
  QS_ASSIGN_OR_RETURN(File marker, File::Open(folder + kMarkerName, O_RDWR | O_CREAT));
  const absl::Status locked = marker.TryLock();
  if (absl::IsAborted(locked)) {
    return absl::FailedPreconditionError(Quote(dir) + " is in use by another cache");
  }
  QS_RETURN_IF_ERROR(locked);

  std::unique_ptr<ChunkStore> store(new ChunkStore(folder, std::move(marker), limit_bytes));
  ChunkStore& self = *store;
  std::ranges::sort(files, {}, &FileInfo::modified);
  MutexLock lock(self.mu_);
  for (const FileInfo& file : files) {
    const std::optional<uint64_t> id = IdOf(file.name);
    if (!id) continue;
    self.by_id_[*id] = self.by_use_.insert(self.by_use_.end(), {*id, DiskBytes(file.size)});
    self.used_bytes_ += DiskBytes(file.size);
  }
  self.Reserve(0);  // The limit may have been lowered.
  return store;
}

std::string ChunkStore::PathOf(uint64_t id) const { return folder_ + NameOf(id); }

uint64_t ChunkStore::used_bytes() const {
  MutexLock lock(mu_);
  return used_bytes_;
}

bool ChunkStore::Has(std::string_view key) const {
  MutexLock lock(mu_);
  return by_id_.contains(Hash(key));
}

std::optional<std::string> ChunkStore::Get(std::string_view key) {
  constexpr uint64_t kMaxFileBytes = uint64_t{1} << 20;
  const uint64_t id = Hash(key);
  {
    MutexLock lock(mu_);
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) return std::nullopt;
    by_use_.splice(by_use_.end(), by_use_, found->second);
  }
  const absl::StatusOr<File> file = File::Open(PathOf(id), O_RDONLY);
  // A want of descriptors says nothing about the file, and must not empty the cache.
  if (absl::IsUnavailable(file.status())) return std::nullopt;
  if (file.ok()) {
    const std::string contents = file->Read(0, kMaxFileBytes).value_or("");
    ByteReader reader(contents);
    const auto checksum = reader.Fixed<uint64_t>();
    if (const std::string_view bytes = reader.Rest(); checksum == ChecksumOf(key, bytes)) {
      file->Touch();  // Keeps the order of use across a restart.
      return std::string(bytes);
    }
  }
  MutexLock lock(mu_);
  Remove(id);
  return std::nullopt;
}

absl::Status ChunkStore::Put(std::string_view key, std::string_view bytes) {
  const uint64_t id = Hash(key);
  std::string contents;
  PutFixed(contents, ChecksumOf(key, bytes));
  contents.append(bytes);
  const uint64_t size = DiskBytes(contents.size());
  {
    MutexLock lock(mu_);
    if (by_id_.contains(id) || !Reserve(size)) return absl::OkStatus();
  }
  const absl::StatusOr<File> file = File::Open(PathOf(id), O_WRONLY | O_CREAT | O_TRUNC);
  absl::Status status = file.ok() ? file->Write(contents) : file.status();
  if (!status.ok()) RemoveFile(PathOf(id)).IgnoreError();
  MutexLock lock(mu_);
  if (status.ok() && !by_id_.contains(id)) {
    by_id_[id] = by_use_.insert(by_use_.end(), {id, size});
  } else {
    used_bytes_ -= size;
  }
  return status;
}

bool ChunkStore::Reserve(uint64_t bytes) {
  if (bytes > limit_bytes_) return false;
  while (used_bytes_ + bytes > limit_bytes_) {
    if (by_use_.empty()) return false;
    Remove(by_use_.front().id);
  }
  used_bytes_ += bytes;
  return true;
}

void ChunkStore::Remove(uint64_t id) {
  const auto node = by_id_.extract(id);
  if (node.empty()) return;
  QS_DCHECK(used_bytes_ >= node.mapped()->bytes);
  used_bytes_ -= node.mapped()->bytes;
  by_use_.erase(node.mapped());
  RemoveFile(PathOf(id)).IgnoreError();
}

}  // namespace qs::internal
