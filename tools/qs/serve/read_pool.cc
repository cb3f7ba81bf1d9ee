#include "serve/read_pool.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace qs::program {

void ReadPool::Run(Read read) {
  const absl::Time deadline = absl::Now() + timeout_;
  if (!patient_.full()) {
    return patient_.Run([read = std::move(read), deadline] { read({.deadline = deadline}); });
  }
  prompt_.Run([this, read = std::move(read), deadline] {
    if (read({.deadline = absl::InfinitePast(), .is_last = false})) return;
    patient_.Run([read, deadline] { read({.deadline = deadline, .is_retry = true}); });
  });
}

absl::Duration TimeLeft(absl::Time deadline) {
  return std::max(deadline - absl::Now(), absl::ZeroDuration());
}

}  // namespace qs::program
