#include "lib/storage/space_watch.h"

#include <rocksdb/file_system.h>
#include <rocksdb/listener.h>
#include <rocksdb/options.h>
#include <rocksdb/sst_file_manager.h>

#include <utility>

#include "lib/base/mutex.h"
#include "lib/storage/engine.h"

namespace qs::internal {

class SpaceWatch::Listener final : public rocksdb::EventListener {
 public:
  // A soft error, as from a compaction, stops no write and clears safely.
  void OnBackgroundError(rocksdb::BackgroundErrorReason /*reason*/,
                         rocksdb::Status* error) override {
    if (!error->IsNoSpace() || error->severity() < rocksdb::Status::Severity::kHardError) return;
    MutexLock lock(mu_);
    status_.Update(ToStatus(*error));
  }

  absl::Status status() const {
    MutexLock lock(mu_);
    return status_;
  }

 private:
  mutable Mutex mu_;
  absl::Status status_ ABSL_GUARDED_BY(mu_);
};

// Has RocksDB wait for space for ever. Turning its recovery off will not do: only while one is
// pending can a flush that is already under way pass the broken log file without an assertion.
class SpaceWatch::ShownDisk final : public rocksdb::FileSystemWrapper {
 public:
  ShownDisk(const std::shared_ptr<rocksdb::FileSystem>& real, std::shared_ptr<Listener> listener)
      : FileSystemWrapper(real), listener_(std::move(listener)) {}

  const char* Name() const override { return "qs"; }
  rocksdb::IOStatus GetFreeSpace(const std::string& path, const rocksdb::IOOptions& options,
                                 uint64_t* bytes, rocksdb::IODebugContext* debug) override {
    if (!listener_->status().ok()) return rocksdb::IOStatus::NoSpace();
    return target()->GetFreeSpace(path, options, bytes, debug);
  }

 private:
  const std::shared_ptr<Listener> listener_;
};

SpaceWatch::SpaceWatch(rocksdb::DBOptions& options) : listener_(std::make_shared<Listener>()) {
  options.listeners.push_back(listener_);
  options.sst_file_manager.reset(rocksdb::NewSstFileManager(
      options.env, std::make_shared<ShownDisk>(options.env->GetFileSystem(), listener_),
      options.info_log));
}

absl::Status SpaceWatch::status() const { return listener_->status(); }

}  // namespace qs::internal
