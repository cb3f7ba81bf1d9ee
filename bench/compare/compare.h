// qs beside its peers, on the same data in one run. Each part prints its figures and adds its
// goals.
#pragma once

#include <string>

#include "bench/compare/goals.h"
#include "bench/compare/subjects.h"

namespace qs::bench {

// Import, catching up and bootstrap. It discards what an earlier run has loaded.
void CompareLoads(Subjects& subjects, Goals& goals);
// Get beside RocksDB, LMDB, Redis and a bare filter. Draws them in `chart_file`, if one is named.
void CompareLookups(Subjects& subjects, Goals& goals, const std::string& chart_file);
// How soon a write is readable elsewhere, beside etcd and Redis.
void ComparePropagation(Subjects& subjects, Goals& goals);
// Small synced writes from many clients, beside etcd.
void CompareWrites(Subjects& subjects, Goals& goals);
// The server's CPU for a read of a hot key, beside etcd's.
void CompareServedReads(Goals& goals);
// The threads, and the delay to a write, that 5,000 idle watchers and 1,000 followers cost.
void MeasureIdleCalls(Goals& goals);
// What a follower costs its parent.
void MeasureFanOut(Goals& goals);

}  // namespace qs::bench
