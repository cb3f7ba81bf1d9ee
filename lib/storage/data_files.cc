#include "lib/storage/data_files.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <rocksdb/listener.h>
#include <rocksdb/options.h>
#include <rocksdb/sst_file_manager.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "lib/storage/engine.h"
#include "lib/storage/ingest.h"
#include "lib/storage/rocksdb_globals.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using rocksdb::FileOptions;
using rocksdb::FSRandomAccessFile;
using rocksdb::FSWritableFile;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

// Tags the message of an error that AsFullDisk has disguised, so that ToStatus can undo that.
constexpr std::string_view kNotFull = "(other than lack of space) ";

// Reports any failed write as a full disk, the only kind that RocksDB 7.8 survives. After any
// other, a flush in progress may reach the broken log file and fail an assertion.
IOStatus AsFullDisk(const std::string& cause) {
  IOStatus status = IOStatus::NoSpace(std::string(kNotFull) + cause);
  status.SetRetryable(true);
  return status;
}
IOStatus AsFullDisk(const IOStatus& status) {
  return status.ok() || status.IsNoSpace() ? status : AsFullDisk(status.ToString());
}
IOStatus AsFullDisk(const absl::Status& status) {
  return status.ok() ? IOStatus::OK() : AsFullDisk(Message(status));
}

std::string NameOf(const std::string& path) { return path.substr(path.rfind('/') + 1); }

// A file being written. With a `record`, each sync is noted there before RocksDB learns of it.
class OutputFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  OutputFile(std::unique_ptr<FSWritableFile> file, std::string name, SyncRecord* record)
      : FSWritableFileOwnerWrapper(std::move(file)), name_(std::move(name)), record_(record) {}

  IOStatus Append(const Slice& data, const IOOptions& io, IODebugContext* debug) override {
    IOStatus status = AsFullDisk(target()->Append(data, io, debug));
    if (record_ == nullptr) return status;
    MutexLock lock(mu_);
    broken_ |= !status.ok();
    if (!broken_) {
      hash_.Add({data.data(), data.size()});
      bytes_ += data.size();
    }
    return status;
  }
  IOStatus Append(const Slice& data, const IOOptions& io,
                  const rocksdb::DataVerificationInfo& /*checksum*/,
                  IODebugContext* debug) override {
    return Append(data, io, debug);
  }
  IOStatus Sync(const IOOptions& io, IODebugContext* debug) override {
    return Recorded([&] { return target()->Sync(io, debug); });
  }
  IOStatus Fsync(const IOOptions& io, IODebugContext* debug) override {
    return Recorded([&] { return target()->Fsync(io, debug); });
  }
  IOStatus RangeSync(uint64_t offset, uint64_t bytes, const IOOptions& io,
                     IODebugContext* debug) override {
    return AsFullDisk(target()->RangeSync(offset, bytes, io, debug));
  }
  IOStatus Close(const IOOptions& io, IODebugContext* debug) override {
    return AsFullDisk(target()->Close(io, debug));
  }

 private:
  IOStatus Recorded(absl::FunctionRef<IOStatus()> sync) {
    if (record_ == nullptr) return AsFullDisk(sync());
    SyncedState::Prefix prefix;
    {
      MutexLock lock(mu_);
      prefix = {bytes_, hash_.value()};
    }
    const IOStatus status = sync();
    MutexLock lock(mu_);
    // After a failed sync, the next may succeed although the kernel has dropped the pages.
    broken_ |= !status.ok();
    return broken_ ? AsFullDisk(status) : AsFullDisk(record_->NoteSynced(name_, prefix));
  }

  const std::string name_;
  SyncRecord* const record_;
  Mutex mu_;
  StreamHash hash_ ABSL_GUARDED_BY(mu_);
  uint64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool broken_ ABSL_GUARDED_BY(mu_) = false;
};

// The tables of all nodes in the process hold a quarter of its descriptors at most. RocksDB's own
// limit is for one instance, and would also drop the tables' indexes.
constinit std::atomic<uint64_t> open_tables = 0;

// On success the caller must create an OpenTable, whose destructor releases the reservation.
bool TryReserveDescriptor() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  if (++open_tables <= files.rlim_cur / 4) return true;
  --open_tables;
  return false;
}

class OpenTable final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  using FSRandomAccessFileOwnerWrapper::FSRandomAccessFileOwnerWrapper;
  ~OpenTable() override { --open_tables; }
};

// A table beyond the limit on descriptors. It is opened anew for each read.
class ReopenedTable final : public FSRandomAccessFile {
 public:
  ReopenedTable(rocksdb::FileSystem& files, std::string path, const FileOptions& options)
      : files_(files), path_(std::move(path)), options_(options) {}

  IOStatus Read(uint64_t offset, size_t size, const IOOptions& io, Slice* result, char* scratch,
                IODebugContext* debug) const override {
    std::unique_ptr<FSRandomAccessFile> file;
    const IOStatus status = files_.NewRandomAccessFile(path_, options_, &file, debug);
    return status.ok() ? file->Read(offset, size, io, result, scratch, debug) : status;
  }

 private:
  rocksdb::FileSystem& files_;
  const std::string path_;
  const FileOptions options_;
};

// A write-ahead log being replayed. A lenient open skips one that it cannot read, so the fault is
// noted, and Engine::Open fails with it.
class ReplayedLog final : public rocksdb::FSSequentialFileOwnerWrapper {
 public:
  ReplayedLog(std::unique_ptr<FSSequentialFile> file, Health& health)
      : FSSequentialFileOwnerWrapper(std::move(file)), health_(health) {}

  IOStatus Read(size_t size, const IOOptions& io, Slice* result, char* scratch,
                IODebugContext* debug) override {
    IOStatus status = target()->Read(size, io, result, scratch, debug);
    health_.StopWrites(ToStatus(status));
    return status;
  }

 private:
  Health& health_;
};

class DataFiles final : public rocksdb::FileSystemWrapper {
 public:
  DataFiles(const std::shared_ptr<FileSystem>& real, Health& health, SyncRecord* record)
      : FileSystemWrapper(real), health_(health), record_(record) {}

  const char* Name() const override { return "qs"; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    SyncRecord* const record = RecordOf(path);
    IOStatus status = Forget(path);
    if (status.ok()) status = AsFullDisk(target()->NewWritableFile(path, options, file, debug));
    if (status.ok()) *file = std::make_unique<OutputFile>(std::move(*file), NameOf(path), record);
    return status;
  }

  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    IOStatus status = target()->NewSequentialFile(path, options, file, debug);
    if (!path.ends_with(".log")) return status;
    health_.StopWrites(ToStatus(status));
    if (status.ok()) *file = std::make_unique<ReplayedLog>(std::move(*file), health_);
    return status;
  }

  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    if (status.ok() && TryReserveDescriptor()) {
      *file = std::make_unique<OpenTable>(std::move(*file));
    } else if (status.ok()) {
      *file = std::make_unique<ReopenedTable>(*target(), path, options);
    }
    if (status.ok()) RememberReadsIfIngesting(path, *file);
    return status;
  }

  IOStatus DeleteFile(const std::string& path, const IOOptions& io,
                      IODebugContext* debug) override {
    const IOStatus status = Forget(path);
    return status.ok() ? target()->DeleteFile(path, io, debug) : status;
  }

  // RocksDB resumes by itself once it sees free space. Reporting none after writes have stopped
  // keeps it from trying that unsafe recovery.
  IOStatus GetFreeSpace(const std::string& path, const IOOptions& io, uint64_t* bytes,
                        IODebugContext* debug) override {
    if (!health_.writable().ok()) return IOStatus::NoSpace();
    return target()->GetFreeSpace(path, io, bytes, debug);
  }

 private:
  // The record that tracks `path`, or null. A backup's copies of logs and MANIFESTs also pass
  // through this file system, but lie in another directory.
  SyncRecord* RecordOf(const std::string& path) const {
    const std::string name = NameOf(path);
    const bool recorded = name.ends_with(".log") || name.starts_with("MANIFEST-");
    return recorded && record_ != nullptr && record_->Covers(path) ? record_ : nullptr;
  }

  IOStatus Forget(const std::string& path) {
    SyncRecord* const record = RecordOf(path);
    return record != nullptr ? AsFullDisk(record->Forget(NameOf(path))) : IOStatus::OK();
  }

  Health& health_;
  SyncRecord* const record_;
};

class FaultListener final : public rocksdb::EventListener {
 public:
  explicit FaultListener(Health& health) : health_(health) {}

  void OnCompactionCompleted(rocksdb::DB* /*db*/, const rocksdb::CompactionJobInfo& job) override {
    const auto column =
        static_cast<Column>(std::ranges::find(kColumnNames, job.cf_name) - kColumnNames.begin());
    const absl::Status status = health_.Note(column, ToStatus(job.status));
    // Data that cannot be compacted would pile up until every write hung.
    if (column == Column::kData && absl::IsDataLoss(status)) health_.StopWrites(status);
  }

  void OnBackgroundError(rocksdb::BackgroundErrorReason reason, rocksdb::Status* error) override {
    if (reason == rocksdb::BackgroundErrorReason::kCompaction && error->IsCorruption() &&
        health_.writable().ok()) {
      *error = rocksdb::Status::OK();  // The column is about to be dropped, and stops no write.
    } else if (error->severity() >= rocksdb::Status::Severity::kHardError) {
      // A soft error, as from a compaction that finds no room, stops no write and clears safely.
      health_.StopWrites(ToStatus(*error));
    }
  }

 private:
  Health& health_;
};

}  // namespace

absl::Status ToStatus(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  const std::string text = status.ToString();
  if (const size_t at = text.find(kNotFull); at != std::string::npos) {
    return absl::InternalError("storage failed: " + text.substr(at + kNotFull.size()));
  }
  if (status.IsNoSpace() || status.IsCompactionTooLarge()) {
    return absl::ResourceExhaustedError("the disk is full: " + text);
  }
  if (status.IsCorruption()) return absl::DataLossError("a file is damaged: " + text);
  if (status.IsPathNotFound()) return absl::DataLossError("a file is missing: " + text);
  if (status.IsShutdownInProgress() || status.IsManualCompactionPaused()) return ClosedError();
  return absl::InternalError("storage failed: " + text);
}

std::unique_ptr<rocksdb::Env> Supervise(rocksdb::DBOptions& options, Health& health,
                                        SyncRecord* record) {
  const auto files = std::make_shared<DataFiles>(options.env->GetFileSystem(), health, record);
  std::unique_ptr<rocksdb::Env> env = WithStoragePool(rocksdb::NewCompositeEnv(files));
  options.env = env.get();
  options.listeners.push_back(std::make_shared<FaultListener>(health));
  options.sst_file_manager.reset(rocksdb::NewSstFileManager(options.env, files, options.info_log));
  return env;
}

}  // namespace qs::internal
