// RocksDB's column families, as qs uses them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace qs::internal {

// A proxy has kValues and no kHistory; the other roles the reverse.
enum class Column : uint8_t { kData, kHistory, kLog, kMeta, kValues };
inline constexpr size_t kColumns = 5;
inline constexpr std::array<const char*, kColumns> kColumnNames = {"default", "mvcc", "log", "meta",
                                                                   "values"};

inline constexpr std::array<Column, 4> ColumnsOf(bool proxy) {
  return {Column::kData, proxy ? Column::kValues : Column::kHistory, Column::kLog, Column::kMeta};
}

// For people.
inline constexpr const char* Describe(Column column) {
  constexpr std::array kWords = {"data", "history", "log", "commit times", "cached values"};
  return kWords[static_cast<size_t>(column)];
}

}  // namespace qs::internal
