// Claims that scanners, snapshots, watchers and followers have on a node's data.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/base/executor.h"
#include "lib/base/mutex.h"
#include "lib/base/status.h"

namespace qs::internal {

// Owns what long-lived objects keep open in RocksDB, so that closing the node can take it back.
// Thread-safe, and must outlive its leases.
class Leases {
 public:
  template <typename T>
  class Lease {
   public:
    // Hold the result only for the length of one call.
    absl::StatusOr<std::shared_ptr<T>> Use() const {
      if (std::shared_ptr<T> object = object_.lock()) return object;
      return ClosedError();
    }

   private:
    friend class Leases;
    std::weak_ptr<T> object_;
    std::shared_ptr<void> release_;
  };

  // The lease is revoked once `expired` says so. That is asked every second, under a lock, and
  // never after the lease or the object has gone.
  template <typename T>
  Lease<T> Grant(std::shared_ptr<T> object, std::function<bool()> expired = nullptr) {
    Lease<T> lease;
    lease.object_ = object;
    lease.release_ = Keep({std::move(object), std::move(expired)});
    return lease;
  }

  // Later grants are revoked at once.
  void RevokeAll();

 private:
  struct Granted {
    std::shared_ptr<void> object;
    std::function<bool()> expired;
  };

  std::shared_ptr<void> Keep(Granted granted);
  void RevokeExpired();

  Mutex mu_;
  std::map<uint64_t, Granted> objects_ ABSL_GUARDED_BY(mu_);
  uint64_t grants_ ABSL_GUARDED_BY(mu_) = 0;
  bool revoked_ ABSL_GUARDED_BY(mu_) = false;
  Job expiry_{absl::Seconds(1), [this] { RevokeExpired(); }};
};

}  // namespace qs::internal
