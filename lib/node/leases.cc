#include "lib/node/leases.h"

#include <algorithm>

namespace qs::internal {

std::shared_ptr<void> Leases::Keep(std::shared_ptr<void> object) {
  MutexLock lock(mu_);
  if (revoked_) return nullptr;
  void* address = object.get();
  objects_.emplace(address, std::move(object));
  return {address, [this](void* released) {
            decltype(objects_)::node_type node;  // Destroyed outside the lock.
            MutexLock lock(mu_);
            node = objects_.extract(released);
          }};
}

void Leases::RevokeAll() {
  decltype(objects_) revoked;
  MutexLock lock(mu_);
  revoked_ = true;
  revoked.swap(objects_);
}

void LogHolds::Hold::Renew(Index index) {
  constexpr absl::Duration kTerm = absl::Seconds(30);
  index_ = index;
  lapses_at_seconds_ = absl::ToInt64Seconds(clock_.Uptime() + kTerm);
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
