// What the engine's files share about RocksDB's tables. Only for files that include RocksDB anyway.
#pragma once

#include <rocksdb/db.h>
#include <rocksdb/metadata.h>
#include <rocksdb/table_properties.h>

#include <memory>
#include <string>
#include <vector>

#include "lib/storage/engine.h"
#include "lib/util/status.h"

namespace qs::internal {

// As ToStatus, for opening and reading. Damaged bytes also show as a version, a checksum type or a
// column that RocksDB does not know.
inline absl::Status ReadStatus(const rocksdb::Status& status) {
  if (status.IsNotSupported() || status.IsInvalidArgument() || status.IsNotFound()) {
    return absl::DataLossError("a file is damaged or missing: " + status.ToString());
  }
  return ToStatus(status);
}

inline std::vector<rocksdb::LevelMetaData> LevelsOf(rocksdb::DB& db,
                                                    rocksdb::ColumnFamilyHandle* family) {
  rocksdb::ColumnFamilyMetaData column;
  if (family != nullptr) db.GetColumnFamilyMetaData(family, &column);
  return std::move(column.levels);
}

inline std::vector<rocksdb::SstFileMetaData> TablesOf(rocksdb::DB& db,
                                                      rocksdb::ColumnFamilyHandle* family) {
  std::vector<rocksdb::SstFileMetaData> tables;
  for (const rocksdb::LevelMetaData& level : LevelsOf(db, family)) {
    tables.insert(tables.end(), level.files.begin(), level.files.end());
  }
  return tables;
}

inline std::string PathOf(const rocksdb::SstFileMetaData& table) {
  return table.directory + "/" + table.relative_filename;
}

// Notes in each table where its deleted keys lie, for Engine::CompactDeletedRanges.
std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> NewTombstoneSampler();

}  // namespace qs::internal
