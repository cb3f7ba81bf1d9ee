// An empty gRPC call over loopback TCP, which no fetch can beat.
#pragma once

#include <functional>

namespace qs::bench {

// Starts a server in this process. It lives as long as the returned function, which calls it.
std::function<void()> StartEmptyCalls();
// The same with one message each way on a stream that stays open, which no two hops can beat.
std::function<void()> StartEmptyEchoes();

}  // namespace qs::bench
