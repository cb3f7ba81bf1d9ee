// The writing half of the file system that RocksDB sees.
#pragma once

#include <memory>
#include <string>

#include "lib/storage/health.h"
#include "lib/storage/sync_record.h"

namespace rocksdb {
class FileSystem;
}

namespace qs::internal {

// Wraps `real`. It enters each sync of a write-ahead log or MANIFEST in `record`, unless that is
// null, and reports failed writes in the one form that RocksDB survives, which ToStatus undoes.
// Once `health` has stopped writes, it lets no log replace the live one.
std::shared_ptr<rocksdb::FileSystem> WithRecordedWrites(
    const std::shared_ptr<rocksdb::FileSystem>& real, SyncRecord* record, const Health& health);

inline std::string BaseName(const std::string& path) { return path.substr(path.rfind('/') + 1); }

inline bool IsManifest(const std::string& name) { return name.starts_with("MANIFEST-"); }

}  // namespace qs::internal
