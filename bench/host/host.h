// What qs costs the process that embeds it.
#pragma once

namespace qs::bench {

// Live::Get on one thread and on two, beside the usual way to share a replaceable object.
void MeasureLive();

// The threads and wake-ups of this process while it holds a proxy that has nothing to do. Call it
// before any other use of qs.
void MeasureIdleProxy();

}  // namespace qs::bench
