#include "tests/campaign/disk.h"

#include <fcntl.h>
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "tests/campaign/durable_state.h"

namespace qs::campaign {

namespace fs = std::filesystem;
using rocksdb::FileOptions;
using rocksdb::FSWritableFile;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

namespace {

std::string LinkOf(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

}  // namespace

class Disk::FileSystem final : public rocksdb::FileSystemWrapper {
 public:
  explicit FileSystem(std::string dir)
      : FileSystemWrapper(rocksdb::FileSystem::Default()), dir_(std::move(dir)) {}
  const char* Name() const override { return "campaign"; }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<FSWritableFile>* file, IODebugContext* debug) override {
    const auto lock = Change();
    if (strict && room == 0) return Refuse(path);
    if (Fails(EMFILE)) return Error(path, EMFILE);
    IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (!status.ok()) return status;
    if (Holds(path)) Durable().NoteSynced(path);  // It may have been truncated.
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
    if (to == dir_ + "/QS" && fail_marker_sync.exchange(false)) fail_directory_sync = true;
    return target()->RenameFile(from, to, options, debug);
  }
  IOStatus LinkFile(const std::string& from, const std::string& to, const IOOptions& options,
                    IODebugContext* debug) override {
    const auto lock = Change();
    IOStatus status = target()->LinkFile(from, to, options, debug);
    // A backup links the finished tables of another directory, whose syncs this disk never saw.
    if (status.ok() && Holds(to) && !Holds(from)) Durable().NoteSynced(to);
    return status;
  }
  IOStatus DeleteFile(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    const auto lock = Change();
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

  // Only the simulated power is ever cut, so no real sync is needed.
  // Returns an errno, or 0.
  int Sync(const std::string& path) {
    const std::lock_guard lock(mu);
    if (!announced_) {
      Change();
      if (const int error = DirectSyncError(path); error != 0) return error;
    }
    if (!IsStranded(path)) Durable().NoteSynced(path);
    return 0;
  }

  void DropCache(const std::string& path) {
    const std::lock_guard lock(mu);
    if (!IsStranded(path)) return;
    fs::resize_file(stranded, stranded_from);
    stranded.clear();
  }

  bool Holds(const std::string& path) const { return path == dir_ || path.starts_with(dir_ + "/"); }

  DurableState& Durable() {
    if (durable == nullptr) durable = std::make_shared<DurableState>(dir_);
    return *durable;
  }

  std::recursive_mutex mu;  // A hook may capture an image.
  std::function<void()> hook;
  std::shared_ptr<DurableState> durable;  // Null until the directory is next used.
  std::optional<uint64_t> room;
  bool strict = false;
  uint64_t refusals = 0;
  std::function<uint64_t()> measure_room;
  std::atomic<int> failing = 0;  // An errno.
  uint64_t one_in = 1;
  std::atomic<int> log_opens_left = -1;
  std::atomic<bool> fail_marker_sync = false;
  std::atomic<bool> fail_directory_sync = false;
  std::atomic<int> table_reads_left = -1;
  std::atomic<bool> any_spoiled = false;
  std::string spoiled;
  std::string stranded;
  uint64_t stranded_from = 0;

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
      const auto lock = disk_.Change();
      if (disk_.Fails(EIO)) return Error(path_, EIO);
      disk_.Durable().NoteOverwrite(path_);
      return target()->Write(offset, data, options, debug);
    }
    IOStatus Sync(const IOOptions& options, IODebugContext* debug) override {
      const auto lock = disk_.Change();
      return disk_.SyncOrFail(*target(), path_, options, debug);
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
    IOStatus Sync(const IOOptions& options, IODebugContext* debug) override {
      const auto lock = disk_.Change();
      if (disk_.strict && disk_.room == 0) return disk_.Refuse(path_);
      return disk_.SyncOrFail(*target(), path_, options, debug);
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
    Durable();
    if (hook) hook();
    Measure();
    return lock;
  }

  // The caller has called Change, so the sync that RocksDB now makes must not call the hook again.
  template <typename RealFile>
  IOStatus SyncOrFail(RealFile& file, const std::string& path, const IOOptions& options,
                      IODebugContext* debug) {
    if (Fails(EIO)) return Error(path, EIO);
    announced_ = true;
    IOStatus status = file.Sync(options, debug);
    announced_ = false;
    return status;
  }

  // The errno of a sync that has not come through a file of env(), or 0.
  int DirectSyncError(const std::string& path) {
    if (std::error_code gone; fail_directory_sync && fs::exists(path + "/QS", gone)) {
      fail_directory_sync = false;
      ++refusals;
      return EIO;
    }
    if (Fails(EIO)) return EIO;
    if (!strict || room != 0) return 0;
    ++refusals;
    return ENOSPC;
  }

  bool IsStranded(const std::string& path) const {
    std::error_code gone;
    return !stranded.empty() && fs::equivalent(path, stranded, gone);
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

  const std::string dir_;
  bool announced_ = false;
  Dice dice_{1};
};

// The disks of this process.
struct Disk::Mounts {
  static Mounts& Get() {
    static auto* const mounts = new Mounts();  // Threads may still sync while the program exits.
    return *mounts;
  }

  // Each disk holds a descriptor for each of its files.
  Mounts() {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 1 << 16));
    setrlimit(RLIMIT_NOFILE, &files);
  }

  std::shared_ptr<FileSystem> Holding(const std::string& link) {
    std::error_code closed;
    const std::string path = fs::read_symlink(link, closed);
    const std::lock_guard lock(mu);
    for (const std::shared_ptr<FileSystem>& files : disks) {
      if (files->Holds(path)) return files;
    }
    return nullptr;
  }

  std::mutex mu;
  std::vector<std::shared_ptr<FileSystem>> disks;
};

// Nodes name their files by canonical paths.
Disk::Disk(std::string dir)
    : dir_(fs::weakly_canonical(std::move(dir))),
      files_(std::make_shared<FileSystem>(dir_)),
      env_(rocksdb::NewCompositeEnv(files_)) {
  const std::lock_guard lock(Mounts::Get().mu);
  Mounts::Get().disks.push_back(files_);
}

Disk::~Disk() {
  const std::lock_guard lock(Mounts::Get().mu);
  std::erase(Mounts::Get().disks, files_);
}

std::optional<int> Disk::Sync(int descriptor) {
  const std::string link = LinkOf(descriptor);
  const std::shared_ptr<FileSystem> files = Mounts::Get().Holding(link);
  if (files == nullptr) return std::nullopt;
  if (const int error = files->Sync(link); error != 0) {
    errno = error;
    return -1;
  }
  return 0;
}

void Disk::DropCache(int descriptor) {
  const std::string link = LinkOf(descriptor);
  if (const std::shared_ptr<FileSystem> files = Mounts::Get().Holding(link)) files->DropCache(link);
}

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

void Disk::FailMarkerSync() { files_->fail_marker_sync = true; }

void Disk::FailDirectorySync() { files_->fail_directory_sync = true; }

void Disk::Strand(const std::string& path, uint64_t synced_bytes) {
  const std::lock_guard lock(files_->mu);
  files_->stranded = path;
  files_->stranded_from = synced_bytes;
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
  files_->Durable();
  files_->hook = std::move(hook);
}

Disk::Image Disk::Capture(const std::string& path, bool power_cut, Dice& dice) {
  const std::lock_guard lock(files_->mu);
  if (!power_cut) return {path, files_->Durable().Copy(dir_, path)};
  files_->Durable().CutPower(dir_, path, dice);
  return {path, nullptr};
}

void Disk::Restore(Image image) {
  const std::lock_guard lock(files_->mu);
  fs::remove_all(dir_);
  fs::rename(image.path, dir_);
  files_->durable = std::move(image.durable);
}

void Disk::ForgetUnsynced() {
  const std::lock_guard lock(files_->mu);
  files_->durable = nullptr;
}

}  // namespace qs::campaign

// These take the place of the C library's, for RocksDB too. The library syncs some directories
// itself, and its tools take no Env, so an Env alone would miss those syncs.
extern "C" [[gnu::visibility("default")]] int fsync(int fd) {
  const std::optional<int> result = qs::campaign::Disk::Sync(fd);
  return result ? *result : static_cast<int>(syscall(SYS_fsync, fd));
}

extern "C" [[gnu::visibility("default")]] int fdatasync(int fd) { return fsync(fd); }

extern "C" [[gnu::visibility("default")]] int posix_fadvise(int fd, off_t offset, off_t len,
                                                            int advise) noexcept {
  if (advise == POSIX_FADV_DONTNEED) qs::campaign::Disk::DropCache(fd);
  return syscall(SYS_fadvise64, fd, offset, len, advise) == 0 ? 0 : errno;
}
