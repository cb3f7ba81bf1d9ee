// The thread whose life tells attached readers that their node is there.
#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "lib/rpc/attach/answers.h"
#include "lib/util/latch.h"

namespace qs::internal::attach {

// It puts its id into each database's header as a robust futex, which the kernel clears when the
// thread ends, even by SIGKILL. A reader therefore learns of that from one load.
class OwnerThread {
 public:
  // Calls `tick` ten times a second. Fails if a database has an owner already.
  static absl::StatusOr<std::unique_ptr<OwnerThread>> Start(const AttachedDatabases& databases,
                                                            std::function<void()> tick);
  ~OwnerThread();

 private:
  OwnerThread() = default;

  Latch stopped_;
  std::thread thread_;
};

}  // namespace qs::internal::attach
