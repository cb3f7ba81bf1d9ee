// RocksDB's column families, as qs uses them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace qs::internal {

// A database has either kHistory or kValues; see layout.h.
enum class Column : uint8_t { kData, kHistory, kLog, kMeta, kValues };
inline constexpr size_t kColumns = 5;
inline constexpr std::array<const char*, kColumns> kColumnNames = {"default", "mvcc", "log", "meta",
                                                                   "values"};

// The column's name in messages.
inline constexpr const char* Describe(Column column) {
  constexpr std::array kWords = {"data", "history", "log", "commit times", "cached values"};
  return kWords[static_cast<size_t>(column)];
}

}  // namespace qs::internal
