#include "tests/internal/disk.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <string>
#include <utility>

namespace qs::test {
namespace {

using rocksdb::FileOptions;
using rocksdb::FSRandomAccessFile;
using rocksdb::FSWritableFile;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

class UnsyncedFile : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  using FSWritableFileOwnerWrapper::FSWritableFileOwnerWrapper;

  IOStatus Sync(const IOOptions& /*io*/, IODebugContext* /*debug*/) override { return {}; }
  IOStatus Fsync(const IOOptions& io, IODebugContext* debug) override { return Sync(io, debug); }
};

// Holds back what has not been synced.
class WriteAheadLog final : public UnsyncedFile {
 public:
  WriteAheadLog(std::unique_ptr<FSWritableFile> file, Disk& disk)
      : UnsyncedFile(std::move(file)), disk_(disk) {}

  using UnsyncedFile::Append;
  IOStatus Append(const Slice& data, const IOOptions& /*io*/, IODebugContext* /*debug*/) override {
    const std::lock_guard lock(mu_);
    unsynced_.append(data.data(), data.size());
    return {};
  }

  IOStatus Sync(const IOOptions& io, IODebugContext* debug) override {
    disk_.sync.Reach();
    return WriteThrough(io, debug);
  }

  IOStatus Close(const IOOptions& io, IODebugContext* debug) override {
    WriteThrough(io, debug).PermitUncheckedError();
    return target()->Close(io, debug);
  }

 private:
  IOStatus WriteThrough(const IOOptions& io, IODebugContext* debug) {
    if (!disk_.powered) return IOStatus::IOError("the power is off");
    const std::lock_guard lock(mu_);
    return target()->Append(std::exchange(unsynced_, {}), io, debug);
  }

  Disk& disk_;
  std::mutex mu_;
  std::string unsynced_;
};

class Table final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  Table(std::unique_ptr<FSRandomAccessFile> file, Disk& disk)
      : FSRandomAccessFileOwnerWrapper(std::move(file)), disk_(disk) {}

  IOStatus Read(uint64_t offset, size_t size, const IOOptions& io, Slice* result, char* scratch,
                IODebugContext* debug) const override {
    disk_.table_read.Reach();
    return target()->Read(offset, size, io, result, scratch, debug);
  }

 private:
  Disk& disk_;
};

class Directory final : public rocksdb::FSDirectoryWrapper {
 public:
  Directory(std::unique_ptr<FSDirectory> directory, Disk& disk)
      : FSDirectoryWrapper(std::move(directory)), disk_(disk) {}

  IOStatus FsyncWithDirOptions(const IOOptions& /*io*/, IODebugContext* /*debug*/,
                               const rocksdb::DirFsyncOptions& /*options*/) override {
    const bool fail = disk_.fail_next_directory_sync.exchange(false);
    return fail ? IOStatus::IOError("Input/output error") : IOStatus::OK();
  }

 private:
  Disk& disk_;
};

class Files final : public rocksdb::FileSystemWrapper {
 public:
  explicit Files(Disk& disk) : FileSystemWrapper(FileSystem::Default()), disk_(disk) {}

  const char* Name() const override { return "qs::test::Disk"; }

  IOStatus NewWritableFile(const std::string& name, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    IOStatus status = target()->NewWritableFile(name, options, file, debug);
    if (!status.ok()) return status;
    *file = name.ends_with(".log") ? std::make_unique<WriteAheadLog>(std::move(*file), disk_)
                                   : std::make_unique<UnsyncedFile>(std::move(*file));
    return status;
  }

  IOStatus NewRandomAccessFile(const std::string& name, const FileOptions& options,
                               std::unique_ptr<FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    if (disk_.fail_next_random_access_open.exchange(false)) {
      return IOStatus::IOError("Too many open files");
    }
    IOStatus status = target()->NewRandomAccessFile(name, options, file, debug);
    if (status.ok()) *file = std::make_unique<Table>(std::move(*file), disk_);
    return status;
  }

  IOStatus NewDirectory(const std::string& name, const IOOptions& io,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext* debug) override {
    IOStatus status = target()->NewDirectory(name, io, directory, debug);
    if (status.ok()) *directory = std::make_unique<Directory>(std::move(*directory), disk_);
    return status;
  }

  IOStatus GetFileSize(const std::string& name, const IOOptions& io, uint64_t* bytes,
                       IODebugContext* debug) override {
    if (name.ends_with(".sst") && disk_.table_sizes_left-- == 0) {
      return IOStatus::IOError(name, "Input/output error");
    }
    return target()->GetFileSize(name, io, bytes, debug);
  }

 private:
  Disk& disk_;
};

}  // namespace

Disk::Disk() : env_(rocksdb::NewCompositeEnv(std::make_shared<Files>(*this))) {}
Disk::~Disk() = default;

}  // namespace qs::test
