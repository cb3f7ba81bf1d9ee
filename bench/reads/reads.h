// Every public read call of a replica and of a proxy that holds the values, beside LMDB and
// RocksDB.
#pragma once

#include <filesystem>
#include <string>

#include "bench/reads/data_set.h"

namespace qs::bench {

// Keeps the stores in `dir`, and reuses those that are there. Times the rows whose names have a
// match of the regular expression `rows`.
void CompareReads(const DataSet& data, const std::filesystem::path& dir, const std::string& rows);

}  // namespace qs::bench
