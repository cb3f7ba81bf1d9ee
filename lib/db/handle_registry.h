// Claims that scanners, snapshots, watchers and followers have on a node's data.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/util/mutex.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Owns what long-lived objects keep open in RocksDB, so that closing the node can take it back.
// Thread-safe, and must outlive its handles.
class HandleRegistry {
 public:
  explicit HandleRegistry(Runtime& runtime)
      : expiry_(runtime, absl::Seconds(1), [this] { RevokeExpired(); }) {}

  template <typename T>
  class Handle {
   public:
    // Hold the result only for the length of one call.
    absl::StatusOr<std::shared_ptr<T>> Use() const {
      if (std::shared_ptr<T> object = object_.lock()) return object;
      return ClosedError();
    }

   private:
    friend class HandleRegistry;
    std::weak_ptr<T> object_;
    std::shared_ptr<void> release_;
  };

  // The handle is revoked once `expired` says so. That is asked every second, under a lock, and
  // never after the handle or the object has gone.
  template <typename T>
  Handle<T> Grant(std::shared_ptr<T> object, std::function<bool()> expired = nullptr) {
    Handle<T> handle;
    handle.object_ = object;
    handle.release_ = Keep({std::move(object), std::move(expired)});
    return handle;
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
  PeriodicTask expiry_;
};

}  // namespace qs::internal
