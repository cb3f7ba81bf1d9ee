// Adds a finished table to RocksDB, safely on a disk whose reads may fail.
//
// RocksDB 7.8 reads a new table's first and last keys without checking for an error. If the first
// read fails, it files the table under an empty range, so that its keys are absent. If the second
// fails, it aborts. So qs makes both reads itself beforehand, and RocksDB's repeat them from
// memory.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"

namespace rocksdb {
class ColumnFamilyHandle;
class DB;
class FSRandomAccessFile;
}  // namespace rocksdb

namespace qs::internal {

// Moves the table at `path` into the column. It must have at least one key.
absl::Status IngestTable(rocksdb::DB& db, rocksdb::ColumnFamilyHandle& column,
                         const std::string& path);

// The database's file system must pass every file that it opens for random reads through this.
void RememberReadsIfIngesting(const std::string& path,
                              std::unique_ptr<rocksdb::FSRandomAccessFile>& file);

}  // namespace qs::internal
