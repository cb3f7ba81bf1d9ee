// The read cache's disk: one checksummed file for each chunk, under a budget.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "lib/util/files.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// An LRU cache. A file that a crash or the disk has damaged reads as missing, so no write needs to
// be synced. Thread-safe.
class ChunkStore {
 public:
  // With 16 hexadecimal digits, it names a copy of CURRENT in the same folder.
  static constexpr std::string_view kCurrentPrefix = "CURRENT-";

  static absl::StatusOr<std::unique_ptr<ChunkStore>> Open(const std::string& dir,
                                                          uint64_t limit_bytes);

  bool Has(std::string_view key) const;
  // While a file cannot be opened, this gives nothing although Has is true.
  std::optional<std::string> Get(std::string_view key);
  absl::Status Put(std::string_view key, std::string_view bytes);

  uint64_t used_bytes() const;
  // With a slash at the end. Files whose names are not a chunk's are left alone.
  const std::string& folder() const { return folder_; }

 private:
  struct Held {
    uint64_t id;
    uint64_t bytes;
  };

  ChunkStore(std::string folder, File lock, uint64_t limit_bytes)
      : folder_(std::move(folder)), lock_(std::move(lock)), limit_bytes_(limit_bytes) {}

  std::string PathOf(uint64_t id) const;
  // Counts `bytes` as used, unless even evicting everything would not make room for them.
  bool Reserve(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Remove(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::string folder_;
  const File lock_;
  const uint64_t limit_bytes_;

  mutable Mutex mu_;
  std::list<Held> by_use_ ABSL_GUARDED_BY(mu_);  // The oldest first.
  absl::flat_hash_map<uint64_t, std::list<Held>::iterator> by_id_ ABSL_GUARDED_BY(mu_);
  uint64_t used_bytes_ ABSL_GUARDED_BY(mu_) = 0;  // Includes writes in progress.
};

}  // namespace qs::internal
