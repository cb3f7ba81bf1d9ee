#include "tests/campaign/disk.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <optional>
#include <utility>

namespace qs::campaign {

namespace fs = std::filesystem;
using rocksdb::FileOptions;
using rocksdb::FSWritableFile;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

class Disk::FileSystem final : public rocksdb::FileSystemWrapper {
 public:
  FileSystem() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}
  const char* Name() const override { return "campaign"; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    const auto lock = Change();
    if (strict && room == 0) return Refuse(path);
    IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (!status.ok()) return status;
    synced_bytes[path] = 0;
    *file = std::make_unique<File>(*this, path, std::move(*file));
    return status;
  }
  IOStatus ReopenWritableFile(const std::string& path, const FileOptions& options,
                              std::unique_ptr<FSWritableFile>* file,
                              IODebugContext* debug) override {
    const auto lock = Change();
    IOStatus status = target()->ReopenWritableFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<File>(*this, path, std::move(*file));
    return status;
  }
  IOStatus RenameFile(const std::string& from, const std::string& to, const IOOptions& options,
                      IODebugContext* debug) override {
    const auto lock = Change();
    Inherit(from, to);
    synced_bytes.erase(from);
    return target()->RenameFile(from, to, options, debug);
  }
  IOStatus LinkFile(const std::string& from, const std::string& to, const IOOptions& options,
                    IODebugContext* debug) override {
    const auto lock = Change();
    Inherit(from, to);
    return target()->LinkFile(from, to, options, debug);
  }
  IOStatus DeleteFile(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    const auto lock = Change();
    synced_bytes.erase(path);
    return target()->DeleteFile(path, options, debug);
  }
  IOStatus CreateDirIfMissing(const std::string& path, const IOOptions& options,
                              IODebugContext* debug) override {
    const auto lock = Change();
    return target()->CreateDirIfMissing(path, options, debug);
  }
  IOStatus DeleteDir(const std::string& path, const IOOptions& options,
                     IODebugContext* debug) override {
    const auto lock = Change();
    return target()->DeleteDir(path, options, debug);
  }
  IOStatus GetFreeSpace(const std::string& path, const IOOptions& options, uint64_t* bytes,
                        IODebugContext* debug) override {
    const std::lock_guard lock(mu);
    if (!room) return target()->GetFreeSpace(path, options, bytes, debug);
    *bytes = *room;
    return IOStatus::OK();
  }

  std::recursive_mutex mu;  // A hook may capture an image.
  std::function<void()> hook;
  std::map<std::string, uint64_t> synced_bytes;  // Files that are not listed are wholly synced.
  std::optional<uint64_t> room;
  bool strict = false;
  uint64_t refusals = 0;

 private:
  class File final : public rocksdb::FSWritableFileOwnerWrapper {
   public:
    File(FileSystem& disk, std::string path, std::unique_ptr<FSWritableFile> file)
        : FSWritableFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {}

    IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                    IODebugContext* debug) override {
      const auto lock = disk_.Change();
      const size_t fits = std::min<uint64_t>(data.size(), disk_.room.value_or(UINT64_MAX));
      if (disk_.room) *disk_.room -= fits;
      IOStatus status = target()->Append({data.data(), fits}, options, debug);
      return fits < data.size() ? disk_.Refuse(path_) : status;
    }
    IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                    const rocksdb::DataVerificationInfo& /*checksum*/,
                    IODebugContext* debug) override {
      return Append(data, options, debug);
    }
    // Only the simulated power is ever cut, so no real sync is needed.
    IOStatus Sync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
      const auto lock = disk_.Change();
      if (disk_.strict && disk_.room == 0) return disk_.Refuse(path_);
      std::error_code deleted;
      const uint64_t size = fs::file_size(path_, deleted);
      if (!deleted) disk_.synced_bytes[path_] = size;
      return IOStatus::OK();
    }
    IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
      return Sync(options, debug);
    }

   private:
    FileSystem& disk_;
    const std::string path_;
  };

  std::unique_lock<std::recursive_mutex> Change() {
    std::unique_lock lock(mu);
    if (hook) hook();
    return lock;
  }

  // As RocksDB reports ENOSPC.
  IOStatus Refuse(const std::string& path) {
    ++refusals;
    IOStatus status = IOStatus::NoSpace(path, "No space left on device");
    status.SetRetryable(true);
    return status;
  }

  void Inherit(const std::string& from, const std::string& to) {
    synced_bytes.erase(to);
    if (synced_bytes.contains(from)) synced_bytes[to] = synced_bytes[from];
  }
};

// Nodes name their files by canonical paths.
Disk::Disk(std::string dir)
    : dir_(fs::weakly_canonical(std::move(dir))),
      files_(std::make_shared<FileSystem>()),
      env_(rocksdb::NewCompositeEnv(files_)) {}

Disk::~Disk() = default;

void Disk::Fill(uint64_t room_bytes, bool strict) {
  const std::lock_guard lock(files_->mu);
  files_->room = room_bytes;
  files_->strict = strict;
}

void Disk::Free() {
  const std::lock_guard lock(files_->mu);
  files_->room.reset();
}

uint64_t Disk::refusals() const {
  const std::lock_guard lock(files_->mu);
  return files_->refusals;
}

void Disk::BeforeEachChange(std::function<void()> hook) {
  const std::lock_guard lock(files_->mu);
  files_->hook = std::move(hook);
}

Disk::Image Disk::Capture(const std::string& path, bool power_cut, Dice& dice) {
  const std::lock_guard lock(files_->mu);
  fs::copy(dir_, path, fs::copy_options::recursive);
  if (!power_cut) return {path, files_->synced_bytes};
  for (const auto& [file, synced] : files_->synced_bytes) {
    const fs::path copy = path + file.substr(dir_.size());
    if (!fs::exists(copy)) continue;
    fs::resize_file(copy, dice.OneIn(2) ? synced : dice.Between(synced, fs::file_size(copy)));
  }
  return {path, {}};
}

void Disk::Restore(Image image) {
  const std::lock_guard lock(files_->mu);
  fs::remove_all(dir_);
  fs::rename(image.path, dir_);
  files_->synced_bytes = std::move(image.synced_bytes);
}

void Disk::ForgetUnsynced() {
  const std::lock_guard lock(files_->mu);
  files_->synced_bytes.clear();
}

}  // namespace qs::campaign
