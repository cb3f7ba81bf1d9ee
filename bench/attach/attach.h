// Readers in other processes, beside the node's own calls, LMDB and Redis.
#pragma once

#include <filesystem>
#include <string>

#include "bench/reads/data_set.h"

namespace qs::bench {

// The arguments are those of CompareReads, whose stores it reuses and leaves as they were.
void CompareAttached(const DataSet& data, const std::filesystem::path& dir,
                     const std::string& rows);

}  // namespace qs::bench
