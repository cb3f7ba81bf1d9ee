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
#include "lib/storage/manifest.h"
#include "lib/storage/recorded_writes.h"
#include "lib/storage/replay_order.h"
#include "lib/storage/rocksdb_globals.h"
#include "lib/storage/table_properties.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using rocksdb::FileOptions;
using rocksdb::FSRandomAccessFile;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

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
      : FileSystemWrapper(WithRecordedWrites(WithVerifiedProperties(real), record, health)),
        real_(*real),
        health_(health),
        checked_(std::move(checked)),
        replay_order_(strict) {}

  const char* Name() const override { return "qs"; }
  rocksdb::WalFilter* wal_filter() { return &replay_order_; }

  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    IOStatus status = target()->NewSequentialFile(path, options, file, debug);
    if (status.ok() && IsManifest(BaseName(path)))
      return HideTornEnd(path, options.io_options, *file);
    if (!path.ends_with(".log")) return status;
    health_.StopWrites(ToStatus(status));
    if (status.ok()) *file = std::make_unique<ReplayedLog>(std::move(*file), health_);
    return status;
  }

  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    // RocksDB opens this file only to try its options. It reports any failure as an invalid
    // argument, which would pass for damage.
    if (BaseName(path) == "CURRENT") {
      *file = std::make_unique<ReopenedTable>(real_, path, options);
      return IOStatus::OK();
    }
    IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    if (status.ok() && TryReserveDescriptor()) {
      *file = std::make_unique<OpenTable>(std::move(*file));
    } else if (status.ok()) {
      *file = std::make_unique<ReopenedTable>(real_, path, options);
    }
    if (status.ok()) RememberReadsIfIngesting(path, *file);
    return status;
  }

  // RocksDB starts its own recovery once the directory has free space, so this reports none for it.
  // By a table's name it asks whether a compaction would fit, which gets a true answer.
  IOStatus GetFreeSpace(const std::string& path, const IOOptions& io, uint64_t* bytes,
                        IODebugContext* debug) override {
    if (!path.ends_with(".sst")) return IOStatus::NoSpace();
    return target()->GetFreeSpace(path, io, bytes, debug);
  }

 private:
  // RocksDB takes a bad record in a MANIFEST for damage. Beyond the part that is known to have been
  // synced, it is a write that a power cut tore, so the file is made to end before it.
  IOStatus HideTornEnd(const std::string& path, const IOOptions& io,
                       std::unique_ptr<rocksdb::FSSequentialFile>& file) {
    const auto synced = checked_.files.find(BaseName(path));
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

  FileSystem& real_;  // For tables that have been verified.
  Health& health_;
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
    if (job.status.IsNoSpace()) failed_input_bytes_ = job.stats.total_input_bytes;
  }

  void OnBackgroundError(rocksdb::BackgroundErrorReason reason, rocksdb::Status* error) override {
    if (reason == rocksdb::BackgroundErrorReason::kCompaction && error->IsCorruption() &&
        health_.writable().ok()) {
      *error = rocksdb::Status::OK();  // The column is about to be dropped, and stops no write.
    } else if (error->severity() >= rocksdb::Status::Severity::kHardError) {
      health_.StopWrites(ToStatus(*error));
    } else if (error->severity() == rocksdb::Status::Severity::kSoftError) {
      // No size is known for a merge of small tables, whose end RocksDB does not report.
      health_.NoteFailedCompaction({ToStatus(*error), failed_input_bytes_.exchange(0)});
    }
  }

  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* recover) override {
    *recover = health_.TryAwaitRecovery();
  }

 private:
  Health& health_;
  std::atomic<uint64_t> failed_input_bytes_ = 0;
};

}  // namespace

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
