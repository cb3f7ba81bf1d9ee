// Notices that a full disk has stopped a RocksDB instance, and keeps it stopped.
//
// RocksDB's own recovery is not safe to use. In 7.8 it keeps a half-written log file if the write
// buffers are empty, so that the next write aborts or fails for good, and it never recovers from
// failing to create one. qs opens the files afresh instead, as after a crash.
#pragma once

#include <memory>

#include "absl/status/status.h"

namespace rocksdb {
struct DBOptions;
}

namespace qs::internal {

// Thread-safe.
class SpaceWatch {
 public:
  // Watches the instance that is opened with `options`.
  explicit SpaceWatch(rocksdb::DBOptions& options);

  // ResourceExhausted, for good, once writes have stopped.
  absl::Status status() const;

 private:
  class Listener;
  class ShownDisk;

  const std::shared_ptr<Listener> listener_;
};

}  // namespace qs::internal
