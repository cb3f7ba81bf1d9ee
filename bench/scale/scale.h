// How a root, a replica and a proxy bear size and time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qs::bench {

// Loads, bootstraps, reads and reopens. With `machine_bytes`, takes the rest of the machine's
// memory away from the nodes and the page cache meanwhile.
void MeasureScale(size_t keys, uint64_t machine_bytes);

// Churns keys and checks reads through a proxy that keeps evicting.
void Soak(double minutes);

// The growth of a process under the largest batches and reads, many threads and open scans.
void MeasureMemory();

// Scans around many deleted keys, and the time until their disk is free.
void MeasureDeletes();

}  // namespace qs::bench
