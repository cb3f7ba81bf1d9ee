// Claims that scanners, snapshots, watchers and followers have on a node's data.
#pragma once

#include <map>
#include <memory>

#include "absl/status/statusor.h"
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

  template <typename T>
  Lease<T> Grant(std::shared_ptr<T> object) {
    Lease<T> lease;
    lease.object_ = object;
    lease.release_ = Keep(std::move(object));
    return lease;
  }

  // Later grants are revoked at once.
  void RevokeAll();

 private:
  std::shared_ptr<void> Keep(std::shared_ptr<void> object);

  Mutex mu_;
  std::map<void*, std::shared_ptr<void>> objects_ ABSL_GUARDED_BY(mu_);
  bool revoked_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
