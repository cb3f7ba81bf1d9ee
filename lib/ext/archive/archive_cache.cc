#include "qs/archive_cache.h"

#include <utility>

#include "lib/ext/archive/cache.h"
#include "lib/util/process.h"
#include "lib/util/status.h"

namespace qs {
namespace {

using internal::Abandoned;
using internal::CheckProcess;

// A forked child shares the cache's directory and its lock with its parent, and must leave them
// alone.
class ForkSafeCache final : public ArchiveCache {
 public:
  explicit ForkSafeCache(std::unique_ptr<ArchiveCache> cache) : cache_(std::move(cache)) {}
  ~ForkSafeCache() override { internal::LeakIfAbandoned(cache_); }

  void GetCurrent(const std::string& database, uint64_t known, absl::Duration wait,
                  std::function<void(absl::StatusOr<Current>)> done) override {
    if (Abandoned()) return done(CheckProcess());
    cache_->GetCurrent(database, known, wait, std::move(done));
  }

  void ReleaseLongPolls() override {
    if (!Abandoned()) cache_->ReleaseLongPolls();
  }

  absl::StatusOr<uint64_t> SizeOf(const std::string& database,
                                  const std::string& object) const override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return cache_->SizeOf(database, object);
  }

  void Get(const Read& read, std::function<void(absl::StatusOr<Bytes>)> done) override {
    if (Abandoned()) return done(CheckProcess());
    cache_->Get(read, std::move(done));
  }

  ArchiveCacheStats Stats() override { return Abandoned() ? ArchiveCacheStats() : cache_->Stats(); }

 private:
  std::unique_ptr<ArchiveCache> cache_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ArchiveCache>> ArchiveCache::Open(
    const ArchiveCacheOptions& options) {
  QS_RETURN_IF_ERROR(internal::EnterProcess());
  QS_ASSIGN_OR_RETURN(std::unique_ptr<ArchiveCache> cache, internal::OpenArchiveCache(options));
  return std::make_unique<ForkSafeCache>(std::move(cache));
}

}  // namespace qs
