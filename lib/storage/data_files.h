// The file system as RocksDB sees it. It keeps the sync record, bounds the descriptors that tables
// hold, and keeps an instance whose writes have failed stopped.
//
// RocksDB's own recovery is not safe to use. In 7.8 it keeps a half-written log file if the write
// buffers are empty, so that the next write aborts or fails for good, and it never recovers from
// failing to create one. Even clearing a compaction's error is unsafe: if a write fails or the
// instance closes meanwhile, the close never returns. qs opens the files afresh instead, as after a
// crash.
#pragma once

#include <memory>

#include "lib/storage/health.h"
#include "lib/storage/sync_record.h"

namespace rocksdb {
struct DBOptions;
class Env;
}  // namespace rocksdb

namespace qs::internal {

// Sets `options` to use the returned Env, and to report to `health`. The Env, `health` and
// `record` must outlive the instance. `record` is null if it only reads. `checked` is what the
// files have just been found to start with.
std::unique_ptr<rocksdb::Env> Supervise(rocksdb::DBOptions& options, Health& health,
                                        SyncRecord* record, const SyncedState& checked);

}  // namespace qs::internal
