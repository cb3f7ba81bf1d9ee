#include "bench/reads/reads.h"

#include "bench/reads/rows.h"

namespace qs::bench {

void CompareReads(const DataSet& data, const std::filesystem::path& dir, const std::string& rows) {
  Arena arena(data, dir / ("reads-" + data.name), rows);
  Goals goals;
  goals.AtMost("seconds from opening until every value is in memory", 10,
               arena.OpenWithRoomForAll());
  // On less data, what a node needs whatever it holds would outweigh its records.
  if (data.size >= Arena::kMostKeysByDefault) {
    goals.AtMost("bytes of memory for a record beyond its own, on the replica", 48,
                 {arena.overhead_bytes()});
  }
  TimePointReads(arena, goals);
  TimeScans(arena);
  TimeWholeDataCalls(arena);
  TimeReadsBeyondMemory(arena);
  TimeReadsUnderWrites(arena, goals);
  arena.Print();
  goals.Print();
}

}  // namespace qs::bench
