#include "lib/util/compression.h"

#include <zstd.h>

#include <memory>
#include <thread>
#include <vector>

#include "lib/util/mutex.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Contexts are slow to create and too large to keep one for each of a host's threads.
template <typename Context, Context* (*kCreate)(), size_t (*kFree)(Context*)>
class ContextPool {
 public:
  struct GiveBack {
    void operator()(Context* context) const {
      static const size_t kMaxIdle = std::thread::hardware_concurrency() + 1;
      ContextPool& pool = Instance();
      MutexLock lock(pool.mu_);
      if (pool.idle_.size() < kMaxIdle) {
        pool.idle_.push_back(context);
      } else {
        kFree(context);
      }
    }
  };

  static std::unique_ptr<Context, GiveBack> Borrow() {
    ContextPool& pool = Instance();
    MutexLock lock(pool.mu_);
    if (pool.idle_.empty()) return std::unique_ptr<Context, GiveBack>(kCreate());
    std::unique_ptr<Context, GiveBack> context(pool.idle_.back());
    pool.idle_.pop_back();
    return context;
  }

 private:
  static ContextPool& Instance() {
    static auto* const pool = new ContextPool;
    return *pool;
  }

  Mutex mu_;
  std::vector<Context*> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::optional<std::string> Compress(std::string_view bytes, int level) {
  const auto context = ContextPool<ZSTD_CCtx, ZSTD_createCCtx, ZSTD_freeCCtx>::Borrow();
  if (context == nullptr) return std::nullopt;
  // Left uninitialised, so that the pages which the frame does not reach are never touched.
  const size_t room = ZSTD_compressBound(bytes.size());
  const auto frame = std::make_unique_for_overwrite<char[]>(room);
  const size_t size =
      ZSTD_compressCCtx(context.get(), frame.get(), room, bytes.data(), bytes.size(), level);
  if (ZSTD_isError(size) != 0 || size >= bytes.size() - bytes.size() / 16) return std::nullopt;
  return std::string(frame.get(), size);
}

absl::StatusOr<std::string> Decompress(std::string_view frame, size_t length) {
  const auto context = ContextPool<ZSTD_DCtx, ZSTD_createDCtx, ZSTD_freeDCtx>::Borrow();
  if (context == nullptr) return absl::ResourceExhaustedError("no memory for a zstd context");
  if (ZSTD_getFrameContentSize(frame.data(), frame.size()) != length) {
    return absl::DataLossError(fmt::format("not a zstd frame of the recorded {} bytes", length));
  }
  std::string bytes(length, '\0');
  const size_t size =
      ZSTD_decompressDCtx(context.get(), bytes.data(), length, frame.data(), frame.size());
  if (size != length) {
    return absl::DataLossError(fmt::format("damaged zstd frame: {}", ZSTD_getErrorName(size)));
  }
  return bytes;
}

}  // namespace qs::internal
