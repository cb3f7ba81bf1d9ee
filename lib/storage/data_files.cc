#include "lib/storage/data_files.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <rocksdb/listener.h>
#include <rocksdb/options.h>
#include <rocksdb/sst_file_manager.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "lib/storage/engine.h"
#include "lib/storage/ingest.h"
#include "lib/storage/manifest.h"
#include "lib/storage/replay_order.h"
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

bool IsManifest(const std::string& name) { return name.starts_with("MANIFEST-"); }

// Enters syncs in the sync record. Syncing a new file does not make its name durable, and a file
// that the record names but a power cut has removed would count as damage. So what is synced of a
// new file waits here for the sync of the directory, which RocksDB makes before it acknowledges the
// first write to a log. Thread-safe.
class Recorder {
 public:
  Recorder(rocksdb::FileSystem& files, SyncRecord& record) : files_(files), record_(record) {}

  bool Covers(const std::string& path) const { return record_.Covers(path); }

  void NoteCreated(const std::string& name) {
    MutexLock lock(mu_);
    waiting_[name] = std::nullopt;
  }

  IOStatus NoteSynced(const std::string& name, SyncedState::Prefix prefix) {
    MutexLock lock(mu_);
    const auto it = waiting_.find(name);
    if (it == waiting_.end()) return AsFullDisk(record_.NoteSynced(name, prefix));
    if (!it->second || it->second->bytes < prefix.bytes) it->second = prefix;
    return IOStatus::OK();
  }

  IOStatus SyncDirectory(absl::FunctionRef<IOStatus()> sync) {
    std::vector<std::string> covered;
    {
      MutexLock lock(mu_);
      for (const auto& [name, prefix] : waiting_) covered.push_back(name);
    }
    if (IOStatus status = sync(); !status.ok()) return status;
    MutexLock lock(mu_);
    absl::Status status;
    for (const std::string& name : covered) {
      const auto file = waiting_.extract(name);
      if (!file.empty() && file.mapped()) status.Update(record_.NoteSynced(name, *file.mapped()));
    }
    return AsFullDisk(status);
  }

  // Call it before CURRENT names a new MANIFEST. Otherwise a power cut could keep CURRENT but not
  // the names of the MANIFEST and its tables. It could also leave a record that is older than the
  // MANIFEST and so is ignored, and then a torn write could not be told from damage.
  IOStatus PrepareForCurrent(const std::string& manifest, const IOOptions& io) {
    std::unique_ptr<rocksdb::FSDirectory> directory;
    IOStatus status =
        files_.NewDirectory(manifest.substr(0, manifest.rfind('/')), io, &directory, nullptr);
    if (status.ok()) status = SyncDirectory([&] { return directory->Fsync(io, nullptr); });
    return status.ok() ? AsFullDisk(record_.Rewrite()) : AsFullDisk(status);
  }

  IOStatus Forget(const std::string& name) {
    {
      MutexLock lock(mu_);
      waiting_.erase(name);
    }
    return AsFullDisk(record_.Forget(name));
  }

 private:
  rocksdb::FileSystem& files_;
  SyncRecord& record_;
  Mutex mu_;
  std::map<std::string, std::optional<SyncedState::Prefix>> waiting_ ABSL_GUARDED_BY(mu_);
};

class RecordedDirectory final : public rocksdb::FSDirectoryWrapper {
 public:
  RecordedDirectory(std::unique_ptr<FSDirectory> directory, Recorder& recorder)
      : FSDirectoryWrapper(std::move(directory)), recorder_(recorder) {}

  IOStatus Fsync(const IOOptions& io, IODebugContext* debug) override {
    return FsyncWithDirOptions(io, debug, {});
  }
  IOStatus FsyncWithDirOptions(const IOOptions& io, IODebugContext* debug,
                               const rocksdb::DirFsyncOptions& options) override {
    return recorder_.SyncDirectory(
        [&] { return FSDirectoryWrapper::FsyncWithDirOptions(io, debug, options); });
  }

 private:
  Recorder& recorder_;
};

// A file being written. With a `recorder`, each sync is noted there before RocksDB learns of it.
class OutputFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  OutputFile(std::unique_ptr<FSWritableFile> file, std::string path, Recorder* recorder)
      : FSWritableFileOwnerWrapper(std::move(file)), path_(std::move(path)), recorder_(recorder) {}

  IOStatus Append(const Slice& data, const IOOptions& io, IODebugContext* debug) override {
    IOStatus status = AsFullDisk(target()->Append(data, io, debug));
    if (recorder_ == nullptr) return status;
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
    return Recorded(io, [&] { return target()->Sync(io, debug); });
  }
  IOStatus Fsync(const IOOptions& io, IODebugContext* debug) override {
    return Recorded(io, [&] { return target()->Fsync(io, debug); });
  }
  IOStatus RangeSync(uint64_t offset, uint64_t bytes, const IOOptions& io,
                     IODebugContext* debug) override {
    return AsFullDisk(target()->RangeSync(offset, bytes, io, debug));
  }
  IOStatus Close(const IOOptions& io, IODebugContext* debug) override {
    return AsFullDisk(target()->Close(io, debug));
  }

 private:
  IOStatus Recorded(const IOOptions& io, absl::FunctionRef<IOStatus()> sync) {
    if (recorder_ == nullptr) return AsFullDisk(sync());
    SyncedState::Prefix prefix;
    {
      MutexLock lock(mu_);
      prefix = {bytes_, hash_.value()};
    }
    IOStatus status = sync();
    MutexLock lock(mu_);
    // After a failed sync, the next may succeed although the kernel has dropped the pages.
    broken_ |= !status.ok();
    if (broken_) return AsFullDisk(status);
    const std::string name = NameOf(path_);
    status = recorder_->NoteSynced(name, prefix);
    if (!status.ok() || !IsManifest(name) || prepared_) return status;
    status = recorder_->PrepareForCurrent(path_, io);
    prepared_ = status.ok();
    return status;
  }

  const std::string path_;
  Recorder* const recorder_;
  Mutex mu_;
  StreamHash hash_ ABSL_GUARDED_BY(mu_);
  uint64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool broken_ ABSL_GUARDED_BY(mu_) = false;
  bool prepared_ ABSL_GUARDED_BY(mu_) = false;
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

// The first `bytes` of a file.
class FilePrefix final : public rocksdb::FSSequentialFileOwnerWrapper {
 public:
  FilePrefix(std::unique_ptr<FSSequentialFile> file, uint64_t bytes)
      : FSSequentialFileOwnerWrapper(std::move(file)), left_bytes_(bytes) {}

  IOStatus Read(size_t size, const IOOptions& io, Slice* result, char* scratch,
                IODebugContext* debug) override {
    IOStatus status =
        target()->Read(std::min<uint64_t>(size, left_bytes_), io, result, scratch, debug);
    if (status.ok()) left_bytes_ -= result->size();
    return status;
  }

 private:
  uint64_t left_bytes_;
};

class DataFiles final : public rocksdb::FileSystemWrapper {
 public:
  DataFiles(const std::shared_ptr<FileSystem>& real, Health& health, SyncRecord* record,
            SyncedState checked, bool strict)
      : FileSystemWrapper(real),
        health_(health),
        recorder_(record != nullptr ? std::make_unique<Recorder>(*real, *record) : nullptr),
        checked_(std::move(checked)),
        replay_order_(strict) {}

  const char* Name() const override { return "qs"; }
  rocksdb::WalFilter* wal_filter() { return &replay_order_; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    Recorder* const recorder = RecorderOf(path);
    IOStatus status = Forget(path);
    if (status.ok()) status = AsFullDisk(target()->NewWritableFile(path, options, file, debug));
    if (!status.ok()) return status;
    if (recorder != nullptr) recorder->NoteCreated(NameOf(path));
    *file = std::make_unique<OutputFile>(std::move(*file), path, recorder);
    return status;
  }

  IOStatus NewDirectory(const std::string& path, const IOOptions& io,
                        std::unique_ptr<rocksdb::FSDirectory>* directory,
                        IODebugContext* debug) override {
    IOStatus status = target()->NewDirectory(path, io, directory, debug);
    if (status.ok() && recorder_ != nullptr && recorder_->Covers(path + "/")) {
      *directory = std::make_unique<RecordedDirectory>(std::move(*directory), *recorder_);
    }
    return status;
  }

  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    IOStatus status = target()->NewSequentialFile(path, options, file, debug);
    if (status.ok() && IsManifest(NameOf(path)))
      return HideTornEnd(path, options.io_options, *file);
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
  // RocksDB takes a bad record in a MANIFEST for damage. Beyond the part that is known to have been
  // synced, it is a write that a power cut tore, so the file is made to end before it.
  IOStatus HideTornEnd(const std::string& path, const IOOptions& io,
                       std::unique_ptr<rocksdb::FSSequentialFile>& file) {
    const auto synced = checked_.files.find(NameOf(path));
    if (synced == checked_.files.end()) return IOStatus::OK();
    uint64_t bytes = 0;
    IOStatus status = target()->GetFileSize(path, io, &bytes, nullptr);
    if (!status.ok() || bytes <= synced->second.bytes) return status;
    std::string contents;
    status = rocksdb::ReadFileToString(target(), path, &contents);
    if (!status.ok()) return status;
    file = std::make_unique<FilePrefix>(
        std::move(file), std::max<uint64_t>(IntactBytes(contents), synced->second.bytes));
    return status;
  }

  // The recorder that tracks `path`, or null. A backup's copies of logs and MANIFESTs also pass
  // through this file system, but lie in another directory.
  Recorder* RecorderOf(const std::string& path) const {
    const std::string name = NameOf(path);
    const bool recorded = name.ends_with(".log") || IsManifest(name);
    return recorded && recorder_ != nullptr && recorder_->Covers(path) ? recorder_.get() : nullptr;
  }

  IOStatus Forget(const std::string& path) {
    Recorder* const recorder = RecorderOf(path);
    return recorder != nullptr ? recorder->Forget(NameOf(path)) : IOStatus::OK();
  }

  Health& health_;
  const std::unique_ptr<Recorder> recorder_;
  const SyncedState checked_;
  ReplayOrder replay_order_;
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
                                        SyncRecord* record, const SyncedState& checked) {
  const auto files = std::make_shared<DataFiles>(options.env->GetFileSystem(), health, record,
                                                 checked, options.paranoid_checks);
  std::unique_ptr<rocksdb::Env> env = WithStoragePool(rocksdb::NewCompositeEnv(files));
  options.env = env.get();
  options.wal_filter = files->wal_filter();
  options.listeners.push_back(std::make_shared<FaultListener>(health));
  options.sst_file_manager.reset(rocksdb::NewSstFileManager(options.env, files, options.info_log));
  return env;
}

}  // namespace qs::internal
