// Makes the tables of a damaged data directory readable again, whatever became of its MANIFEST.
//
// RocksDB's RepairDB will not do. It discards a table for one bad block, and the MANIFEST that it
// writes for a database of several levels fails RocksDB's own checks.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace qs::internal {

struct TableFile {
  std::string name;
  uint64_t number = 0;
  uint64_t bytes = 0;
  std::string column = {};  // Empty if the table cannot even be opened.
  uint32_t column_id = 0;
  bool ingested = false;
  bool intact = false;  // Every block matches its checksum.
};

// Reads every table in `dir`, in order of their numbers.
absl::StatusOr<std::vector<TableFile>> SurveyTables(const std::string& dir);

// How much of a MANIFEST comes before the first record that is cut short or fails its checksum.
size_t IntactBytes(std::string_view manifest);

// Replaces the MANIFEST of `dir` with one that lists `tables` and keeps all write-ahead logs. The
// tables' order is unknown, so the result may be opened only to read, and only with iterators.
absl::Status ReplaceManifest(const std::string& dir, std::span<const TableFile> tables);

}  // namespace qs::internal
