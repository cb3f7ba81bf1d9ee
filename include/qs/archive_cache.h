// A region's read cache of an archive, without a network listener: `qs serve --role cache` adds
// that. See docs/archive.md. It needs the CMake target qs::qs; qs::core lacks it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/node.h"

namespace qs {

struct ArchiveCacheOptions {
  std::string dir = {};  // Missing, empty or an earlier cache's. One process at a time may use it.
  std::string url = {};
  std::vector<std::string> databases = {std::string(kDefaultDatabase)};
  uint64_t limit_bytes = uint64_t{16} << 30;  // Of disk.
  absl::Duration poll_interval = absl::Milliseconds(500);
  Logger log = {};
};

struct ArchiveCacheStats {
  uint64_t hits = 0;  // Reads answered from the disk alone.
  uint64_t misses = 0;
  uint64_t bucket_reads = 0;  // Of objects, as are the bytes.
  uint64_t bucket_bytes = 0;
  uint64_t bucket_failures = 0;  // Of reads and polls.
  uint64_t disk_bytes = 0;
  uint64_t long_polls = 0;  // Being held.
};

// Thread-safe. Each callback runs once, on any thread, perhaps before the call returns, and must
// not block. Whatever is not an immutable object or the CURRENT of one of its databases is
// NotFound.
class ArchiveCache {
 public:
  // The cache's copy of a database's CURRENT.
  struct Current {
    std::string bytes;
    uint64_t version = 0;  // Changes with the bytes. Never 0.
    // Since the bucket last confirmed the copy; infinite if that was before a restart.
    absl::Duration age;
    // It was written at most this long ago, by the bucket's clock, if `age` is finite.
    absl::Duration unchanged_for;
  };
  struct Read {
    std::string database;
    std::string object;
    uint64_t offset = 0;
    uint64_t length = UINT64_MAX;  // Cut at the object's end.
    bool store = true;             // Whether what is missing may be kept.
  };
  struct Bytes {
    std::string bytes;
    bool hit = false;
  };

  // Never waits for the network.
  static absl::StatusOr<std::unique_ptr<ArchiveCache>> Open(const ArchiveCacheOptions& options);
  // Answers every call that is still waiting.
  virtual ~ArchiveCache() = default;

  // Answers once the version is not `known`, or after `wait`. Never blocks.
  virtual void GetCurrent(const std::string& database, uint64_t known, absl::Duration wait,
                          std::function<void(absl::StatusOr<Current>)> done) = 0;
  // Answers the calls of GetCurrent that are waiting, and later ones at once.
  virtual void ReleaseLongPolls() = 0;

  // An object's name tells its size, so this does no I/O.
  virtual absl::StatusOr<uint64_t> SizeOf(const std::string& database,
                                          const std::string& object) const = 0;
  // Reads the local disk on the caller's thread, and never waits for the bucket there.
  virtual void Get(const Read& read, std::function<void(absl::StatusOr<Bytes>)> done) = 0;

  virtual ArchiveCacheStats Stats() = 0;
};

}  // namespace qs
