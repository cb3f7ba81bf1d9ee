#include "lib/db/log_holds.h"

#include <algorithm>

namespace qs::internal {

void LogHolds::Hold::Renew(Index index) {
  constexpr absl::Duration kTerm = absl::Seconds(30);
  index_ = index;
  lapses_at_seconds_ = absl::ToInt64Seconds(clock_.Uptime() + kTerm);
}

void LogHolds::Hold::Prolong() {
  if (absl::ToInt64Seconds(clock_.Uptime()) < lapses_at_seconds_) Renew(index_);
}

std::shared_ptr<LogHolds::Hold> LogHolds::NewHold() {
  auto hold = std::make_shared<Hold>(clock_);
  MutexLock lock(mu_);
  holds_.push_back(hold);
  return hold;
}

std::optional<Index> LogHolds::Lowest() {
  const int64_t now = absl::ToInt64Seconds(clock_.Uptime());
  std::optional<Index> lowest;
  MutexLock lock(mu_);
  std::erase_if(holds_, [&](const std::weak_ptr<Hold>& weak) {
    const std::shared_ptr<Hold> hold = weak.lock();
    if (hold != nullptr && now < hold->lapses_at_seconds_) {
      lowest = std::min(hold->index_.load(), lowest.value_or(UINT64_MAX));
    }
    return hold == nullptr;
  });
  return lowest;
}

}  // namespace qs::internal
