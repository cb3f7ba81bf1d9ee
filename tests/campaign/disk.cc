#include "tests/campaign/disk.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "tests/campaign/damage.h"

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
    if (Fails(EMFILE)) return Error(path, EMFILE);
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
  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    if (Fails(EMFILE)) return Error(path, EMFILE);
    IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<Table>(*this, path, std::move(*file));
    return status;
  }
  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    if (path.ends_with(".log") && log_opens_left-- == 0) return Error(path, EMFILE);
    return Fails(EMFILE) ? Error(path, EMFILE)
                         : target()->NewSequentialFile(path, options, file, debug);
  }
  IOStatus NewRandomRWFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<rocksdb::FSRandomRWFile>* file,
                           IODebugContext* debug) override {
    if (Fails(EMFILE)) return Error(path, EMFILE);
    IOStatus status = target()->NewRandomRWFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<Record>(*this, path, std::move(*file));
    return status;
  }
  IOStatus NewDirectory(const std::string& path, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext* debug) override {
    return Fails(EMFILE) ? Error(path, EMFILE)
                         : target()->NewDirectory(path, options, directory, debug);
  }
  IOStatus GetChildren(const std::string& path, const IOOptions& options,
                       std::vector<std::string>* names, IODebugContext* debug) override {
    return Fails(EMFILE) ? Error(path, EMFILE) : target()->GetChildren(path, options, names, debug);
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
    Measure();
    if (!room) return target()->GetFreeSpace(path, options, bytes, debug);
    *bytes = *room;
    return IOStatus::OK();
  }

  std::recursive_mutex mu;  // A hook may capture an image.
  std::function<void()> hook;
  std::map<std::string, uint64_t> synced_bytes;  // Files that are not listed are wholly synced.
  std::map<std::string, std::string> synced_records;  // Files that are written in place.
  std::optional<uint64_t> room;
  bool strict = false;
  uint64_t refusals = 0;
  std::function<uint64_t()> measure_room;
  std::atomic<int> failing = 0;  // An errno.
  uint64_t one_in = 1;
  std::atomic<int> log_opens_left = -1;
  std::atomic<int> table_reads_left = -1;
  std::atomic<bool> any_spoiled = false;
  std::string spoiled;

 private:
  class Table final : public rocksdb::FSRandomAccessFileOwnerWrapper {
   public:
    Table(FileSystem& disk, std::string path, std::unique_ptr<FSRandomAccessFile> file)
        : FSRandomAccessFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {}

    IOStatus Read(uint64_t offset, size_t size, const IOOptions& options, rocksdb::Slice* result,
                  char* scratch, IODebugContext* debug) const override {
      if (disk_.table_reads_left >= 0 && disk_.table_reads_left-- == 0) return Error(path_, EIO);
      if (disk_.Fails(EIO) || disk_.IsSpoiled(path_)) return Error(path_, EIO);
      return target()->Read(offset, size, options, result, scratch, debug);
    }

   private:
    FileSystem& disk_;
    const std::string path_;
  };

  // The record of what was synced.
  class Record final : public rocksdb::FSRandomRWFileOwnerWrapper {
   public:
    Record(FileSystem& disk, std::string path, std::unique_ptr<FSRandomRWFile> file)
        : FSRandomRWFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {}

    IOStatus Write(uint64_t offset, const rocksdb::Slice& data, const IOOptions& options,
                   IODebugContext* debug) override {
      const std::lock_guard lock(disk_.mu);
      return disk_.Fails(EIO) ? Error(path_, EIO) : target()->Write(offset, data, options, debug);
    }
    IOStatus Sync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
      const std::lock_guard lock(disk_.mu);
      if (disk_.Fails(EIO)) return Error(path_, EIO);
      disk_.synced_records[path_] = ContentsOf(path_);
      return IOStatus::OK();
    }

   private:
    FileSystem& disk_;
    const std::string path_;
  };

  class File final : public rocksdb::FSWritableFileOwnerWrapper {
   public:
    File(FileSystem& disk, std::string path, std::unique_ptr<FSWritableFile> file)
        : FSWritableFileOwnerWrapper(std::move(file)), disk_(disk), path_(std::move(path)) {}

    IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                    IODebugContext* debug) override {
      const auto lock = disk_.Change();
      if (disk_.Fails(EIO)) {
        target()->Append({data.data(), data.size() / 2}, options, debug).PermitUncheckedError();
        return Error(path_, EIO);
      }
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
      if (disk_.Fails(EIO)) return Error(path_, EIO);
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
    Measure();
    return lock;
  }

  void Measure() {
    if (measure_room) room = measure_room();
  }

  bool Fails(int error) {
    if (failing != error) return false;
    const std::lock_guard lock(mu);
    if (!dice_.OneIn(one_in)) return false;
    ++refusals;
    return true;
  }

  bool IsSpoiled(const std::string& path) {
    if (!any_spoiled) return false;
    const std::lock_guard lock(mu);
    return path.ends_with("/" + spoiled);
  }

  static IOStatus Error(const std::string& path, int error) {
    return IOStatus::IOError(path, std::generic_category().message(error));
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

  Dice dice_{1};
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

void Disk::Limit(uint64_t capacity_bytes) {
  const std::lock_guard lock(files_->mu);
  files_->measure_room = [this, capacity_bytes] {
    uint64_t used = 0;
    std::error_code gone;
    for (fs::recursive_directory_iterator it(dir_, gone), end; it != end; it.increment(gone)) {
      const uint64_t size = it->file_size(gone);
      if (!gone) used += size / std::max<uint64_t>(it->hard_link_count(gone), 1);
    }
    return capacity_bytes - std::min(capacity_bytes, used);
  };
}

void Disk::Fail(int error, uint64_t one_in) {
  const std::lock_guard lock(files_->mu);
  files_->one_in = one_in;
  files_->failing = error;
}

void Disk::FailLogOpen(int skipped) { files_->log_opens_left = skipped; }

void Disk::FailTableRead(int skipped) { files_->table_reads_left = skipped; }

void Disk::Spoil(const std::string& name) {
  const std::lock_guard lock(files_->mu);
  files_->spoiled = name;
  files_->any_spoiled = true;
}

void Disk::Free() {
  const std::lock_guard lock(files_->mu);
  files_->failing = 0;
  files_->any_spoiled = false;
  files_->table_reads_left = -1;
  files_->measure_room = nullptr;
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
  for (const auto& [file, synced] : files_->synced_records) {
    const fs::path copy = path + file.substr(dir_.size());
    if (fs::exists(copy) && dice.OneIn(2)) std::ofstream(copy, std::ios::binary) << synced;
  }
  return {path, {}};
}

void Disk::Restore(Image image) {
  const std::lock_guard lock(files_->mu);
  fs::remove_all(dir_);
  fs::rename(image.path, dir_);
  files_->synced_bytes = std::move(image.synced_bytes);
  files_->synced_records.clear();
}

void Disk::ForgetUnsynced() {
  const std::lock_guard lock(files_->mu);
  files_->synced_bytes.clear();
  files_->synced_records.clear();
}

}  // namespace qs::campaign
