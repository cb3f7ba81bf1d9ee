#include "lib/node/leases.h"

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

}  // namespace qs::internal
