// How a root, a replica and a proxy, each in a process of its own, bear size and time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qs::bench {

// Loads, bootstraps, reads and reopens. With `machine_bytes`, takes the rest of the machine's
// memory away from the nodes and the page cache meanwhile.
void MeasureScale(size_t keys, uint64_t machine_bytes);

// Churns keys and checks reads through a proxy that keeps evicting.
void Soak(double minutes);

}  // namespace qs::bench
