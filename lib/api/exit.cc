#include "lib/api/exit.h"

#include <cxxabi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <utility>
#include <vector>

#include "lib/storage/rocksdb_globals.h"
#include "lib/util/check.h"
#include "lib/util/process.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"
#include "lib/util/thread.h"

// Names the program or shared library that qs is linked into, in the C++ ABI.
extern "C" [[gnu::visibility("hidden")]] void* __dso_handle;

namespace qs::internal {
namespace {

// A node cannot close if exit was called from one of its callbacks, or from a signal handler that
// interrupted one of its calls.
constexpr absl::Duration kCloseTimeout = absl::Seconds(5);

class OpenNodes {
 public:
  static OpenNodes& Instance() {
    static auto* const nodes = new OpenNodes;
    return *nodes;
  }

  absl::StatusOr<std::shared_ptr<void>> BeginUse() {
    MutexLock lock(mu_);
    if (Exiting()) return ExitingError();
    ++uses_;
    return std::shared_ptr<void>(this, [this](void* /*self*/) { EndUse(); });
  }

  void Add(const std::shared_ptr<Core>& core) {
    MutexLock lock(mu_);
    std::erase_if(open_, [](const std::weak_ptr<Core>& other) { return other.expired(); });
    open_.push_back(core);
    if (Exiting()) StartClosing();
  }

  // Returns whether every database was closed in time.
  bool CloseAll() {
    const Deadline deadline = Deadline::After(kCloseTimeout);
    MutexLock lock(mu_);
    BeginExit();
    StartClosing();
    while (uses_ > 0 && unused_.Wait(mu_, deadline)) {
    }
    return uses_ == 0;
  }

 private:
  // On other threads, so that the exit can give up on a node.
  void StartClosing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    for (const std::weak_ptr<Core>& open : std::exchange(open_, {})) {
      std::shared_ptr<Core> core = open.lock();
      if (core == nullptr) continue;
      ++uses_;
      const Task close = [this, &core = *closed_.emplace_back(std::move(core))] {
        core.Close();
        EndUse();
      };
      if (!StartDetachedThread("qs-exit", close).ok())
        Runtime::System().RunSoon(Pool::kBackground, close);
    }
  }

  void EndUse() {
    MutexLock lock(mu_);
    QS_DCHECK(uses_ > 0);
    if (--uses_ == 0) unused_.NotifyAll();
  }

  Mutex mu_;
  CondVar unused_;
  int uses_ ABSL_GUARDED_BY(mu_) = 0;
  std::vector<std::weak_ptr<Core>> open_ ABSL_GUARDED_BY(mu_);
  // Never destroyed, since even a closed core owns objects of RocksDB's.
  std::vector<std::shared_ptr<Core>> closed_ ABSL_GUARDED_BY(mu_);
};

void CloseNodes() {
  if (!Abandoned() && !OpenNodes::Instance().CloseAll()) AbandonAtExit();
}

// RocksDB's destructors are the next to run. In a forked child they would wait for ever for threads
// that it lacks, and under an open database they would crash. An exit handler cannot be removed, so
// this runs the rest of the host's handlers itself and ends the process.
void OnExit(int status, void* /*nothing*/) {
  CloseNodes();
  if (!Abandoned()) return;
  abi::__cxa_finalize(&__dso_handle);
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> BeginStorageUse() {
  QS_RETURN_IF_ERROR(EnterProcess());
  // Only once, so that the nodes stay open for as many of the host's destructors as possible.
  [[maybe_unused]] static const bool registered = [] {
    ConstructRocksDbStatics();
    // If a shared library opens a node before main starts, RocksDB is finalized before OnExit
    // runs. A handler from atexit is then run first, together with that library's destructors.
    return std::atexit(CloseNodes) == 0 && on_exit(OnExit, nullptr) == 0;
  }();
  return OpenNodes::Instance().BeginUse();
}

void CloseAtExit(const std::shared_ptr<Core>& core) { OpenNodes::Instance().Add(core); }

}  // namespace qs::internal
