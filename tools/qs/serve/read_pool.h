// Threads for the reads that memory cannot answer.
#pragma once

#include <functional>

#include "absl/time/time.h"
#include "util/worker_pool.h"

namespace qs::program {

// While a proxy's replicas hang, reads that wait for a fetch take all the threads that may wait. A
// read that needs only the disk must not queue behind them. So when those threads are busy, each
// read is first tried on others with a timeout of zero, and queues only if it needs a fetch.
// Thread-safe.
class ReadPool {
 public:
  struct Attempt {
    absl::Time deadline;
    bool is_last = true;    // If not, a read that times out should return false and not answer.
    bool is_retry = false;  // An earlier attempt timed out.
  };
  // Returns whether it has answered.
  using Read = std::function<bool(const Attempt&)>;

  explicit ReadPool(absl::Duration timeout) : timeout_(timeout) {}

  void Run(Read read);

 private:
  const absl::Duration timeout_;
  WorkerPool patient_{32};
  WorkerPool prompt_{4};  // It feeds `patient_`, so it is destroyed first.
};

// What is left of the time until `deadline`.
absl::Duration TimeLeft(absl::Time deadline);

}  // namespace qs::program
