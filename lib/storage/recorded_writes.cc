#include "lib/storage/recorded_writes.h"

#include <rocksdb/file_system.h>

#include <cerrno>
#include <map>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "lib/storage/engine.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using rocksdb::FileOptions;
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
    if (const IOStatus status = sync(); !status.ok()) return AsFullDisk(status);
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

class OutputFile;

// The write-ahead log that takes writes. Thread-safe.
class LiveLog {
 public:
  explicit LiveLog(const Health& health) : health_(health) {}

  // Another log may replace this one only if this succeeds.
  IOStatus Finish(const IOOptions& io);
  void Set(OutputFile* file) {
    MutexLock lock(mu_);
    file_ = file;
  }
  void Forget(const OutputFile* file) {
    MutexLock lock(mu_);
    if (file_ == file) file_ = nullptr;
  }

 private:
  const Health& health_;
  Mutex mu_;
  OutputFile* file_ ABSL_GUARDED_BY(mu_) = nullptr;
};

// A file being written. With a `recorder`, each sync is noted there before RocksDB learns of it.
// With a `live_log` too, it is a write-ahead log, and becomes the live one.
class OutputFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  OutputFile(std::unique_ptr<FSWritableFile> file, std::string path, Recorder* recorder,
             LiveLog* live_log)
      : FSWritableFileOwnerWrapper(std::move(file)),
        path_(std::move(path)),
        recorder_(recorder),
        live_log_(live_log) {
    if (live_log_ != nullptr) live_log_->Set(this);
  }
  ~OutputFile() override {
    if (live_log_ != nullptr) live_log_->Forget(this);
  }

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
      if (live_log_ != nullptr && !broken_ && bytes_ == synced_bytes_) return IOStatus::OK();
      prefix = {bytes_, hash_.value()};
    }
    IOStatus status = sync();
    MutexLock lock(mu_);
    broken_ |= !status.ok();
    if (!status.ok()) return AsFullDisk(status);
    // After a failed sync, the next may succeed although the kernel has dropped the pages.
    if (broken_) return AsFullDisk("an earlier write to " + path_ + " has failed");
    const std::string name = BaseName(path_);
    status = recorder_->NoteSynced(name, prefix);
    if (status.ok()) synced_bytes_ = prefix.bytes;
    if (!status.ok() || !IsManifest(name) || prepared_) return status;
    status = recorder_->PrepareForCurrent(path_, io);
    prepared_ = status.ok();
    return status;
  }

  const std::string path_;
  Recorder* const recorder_;
  LiveLog* const live_log_;
  Mutex mu_;
  StreamHash hash_ ABSL_GUARDED_BY(mu_);
  uint64_t bytes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t synced_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool broken_ ABSL_GUARDED_BY(mu_) = false;
  bool prepared_ ABSL_GUARDED_BY(mu_) = false;
};

IOStatus LiveLog::Finish(const IOOptions& io) {
  MutexLock lock(mu_);
  if (file_ == nullptr) return IOStatus::OK();
  // A write that failed may be in the log, but is in no write buffer. A flush would mark the log as
  // done for its column alone, and the next opening would replay the write into only the others.
  if (const absl::Status stopped = health_.writable(); !stopped.ok()) return AsFullDisk(stopped);
  // A later sync then has nothing to do, and cannot fail. RocksDB 7.8 leaves that one to a flush,
  // and if it fails there, a commit that was waiting for it tries again and fails an assertion.
  return file_->Sync(io, nullptr);
}

class RecordedWrites final : public rocksdb::FileSystemWrapper {
 public:
  RecordedWrites(const std::shared_ptr<FileSystem>& real, SyncRecord* record, const Health& health)
      : FileSystemWrapper(real),
        recorder_(record != nullptr ? std::make_unique<Recorder>(*real, *record) : nullptr),
        live_log_(health) {}

  const char* Name() const override { return "qs-writes"; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    Recorder* const recorder = RecorderOf(path);
    LiveLog* const log = recorder != nullptr && path.ends_with(".log") ? &live_log_ : nullptr;
    IOStatus status = log != nullptr ? log->Finish(options.io_options) : IOStatus::OK();
    if (status.ok()) status = Forget(path);
    if (status.ok()) status = AsFullDisk(target()->NewWritableFile(path, options, file, debug));
    if (!status.ok()) return status;
    if (recorder != nullptr) recorder->NoteCreated(BaseName(path));
    *file = std::make_unique<OutputFile>(std::move(*file), path, recorder, log);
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

  IOStatus DeleteFile(const std::string& path, const IOOptions& io,
                      IODebugContext* debug) override {
    const IOStatus status = Forget(path);
    return status.ok() ? target()->DeleteFile(path, io, debug) : status;
  }

 private:
  // The recorder that tracks `path`, or null. A backup's copies of logs and MANIFESTs also pass
  // through this file system, but lie in another directory.
  Recorder* RecorderOf(const std::string& path) const {
    const std::string name = BaseName(path);
    const bool recorded = name.ends_with(".log") || IsManifest(name);
    return recorded && recorder_ != nullptr && recorder_->Covers(path) ? recorder_.get() : nullptr;
  }

  IOStatus Forget(const std::string& path) {
    Recorder* const recorder = RecorderOf(path);
    return recorder != nullptr ? recorder->Forget(BaseName(path)) : IOStatus::OK();
  }

  const std::unique_ptr<Recorder> recorder_;
  LiveLog live_log_;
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
  // When it opens, RocksDB 7.8 reports any failure to get a table's size as corruption.
  if (absl::StrContains(text, "Can't access ") && absl::StrContains(text, "IO error: ") &&
      !absl::StrContains(text, std::generic_category().message(ENOENT))) {
    return absl::InternalError("storage failed: " + text);
  }
  if (status.IsCorruption()) return absl::DataLossError("a file is damaged: " + text);
  if (status.IsPathNotFound()) return absl::DataLossError("a file is missing: " + text);
  if (status.IsShutdownInProgress() || status.IsManualCompactionPaused()) return ClosedError();
  return absl::InternalError("storage failed: " + text);
}

std::shared_ptr<rocksdb::FileSystem> WithRecordedWrites(
    const std::shared_ptr<rocksdb::FileSystem>& real, SyncRecord* record, const Health& health) {
  return std::make_shared<RecordedWrites>(real, record, health);
}

}  // namespace qs::internal
