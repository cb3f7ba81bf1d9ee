// Where a reader of an archive gets its objects: from read caches while they serve it well, and
// otherwise from the bucket.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/db/extensions.h"
#include "lib/ext/archive/format.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs::internal {

// Thread-safe. Whatever it returns has been verified.
class ArchiveSource {
 public:
  struct Current {
    Manifest manifest;
    // The Uptime at which its index was last known to include every acknowledged write.
    absl::Duration fresh_at;
    // For the next poll.
    uint64_t cached_version = 0;  // 0 unless a cache's copy was good.
    Deadline asked_at = Deadline::Now();
  };

  // Does not wait for the network.
  static absl::StatusOr<std::shared_ptr<ArchiveSource>> Open(const ArchiveSourceOptions& options);
  ~ArchiveSource();

  // With `last`, waits until the next poll is due or a cache has news. `own` is the reader's index.
  absl::StatusOr<Current> Poll(const Current* last, Index own,
                               const CancellationToken& cancellation);
  absl::StatusOr<std::string> Read(const ObjectId& id, const CancellationToken& cancellation);

  const std::shared_ptr<Bucket>& bucket() const { return bucket_; }

 private:
  class Cache;

  ArchiveSource(std::string database, std::shared_ptr<Bucket> bucket);

  // Null if none is usable.
  Cache* CacheFor(const std::string& name) const;
  absl::StatusOr<Current> PollBucket(const RetryPolicy& retry);

  const std::string database_;
  const std::shared_ptr<Bucket> bucket_;
  std::vector<std::unique_ptr<Cache>> caches_;

  Mutex mu_;
  bool asked_bucket_ ABSL_GUARDED_BY(mu_) = false;
  bool bucket_is_empty_ ABSL_GUARDED_BY(mu_) = false;         // When it last answered.
  std::optional<Manifest> from_bucket_ ABSL_GUARDED_BY(mu_);  // The last that it gave.
};

}  // namespace qs::internal
