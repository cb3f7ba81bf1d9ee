// A limit on this process's threads. RLIMIT_NPROC would count other processes, and spares root.
#pragma once

namespace qs::test {

// From now on pthread_create fails while this many of the threads that it started are running.
void LimitThreads(int most);

}  // namespace qs::test
