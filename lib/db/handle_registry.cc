#include "lib/db/handle_registry.h"

#include <utility>
#include <vector>

namespace qs::internal {

std::shared_ptr<void> HandleRegistry::Keep(Granted granted) {
  MutexLock lock(mu_);
  if (revoked_) return nullptr;
  const uint64_t number = grants_++;
  if (number == 0) expiry_.Request();
  objects_.emplace(number, std::move(granted));
  return {this, [this, number](void*) {
            decltype(objects_)::node_type node;  // Destroyed outside the lock.
            MutexLock lock(mu_);
            node = objects_.extract(number);
          }};
}

void HandleRegistry::RevokeExpired() {
  std::vector<std::shared_ptr<void>> revoked;  // Destroyed outside the lock.
  MutexLock lock(mu_);
  for (auto& [number, granted] : objects_) {
    if (granted.object != nullptr && granted.expired && granted.expired()) {
      revoked.push_back(std::exchange(granted.object, nullptr));
    }
  }
}

void HandleRegistry::RevokeAll() {
  expiry_.Stop();
  decltype(objects_) revoked;
  MutexLock lock(mu_);
  revoked_ = true;
  revoked.swap(objects_);
}

}  // namespace qs::internal
