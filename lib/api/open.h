// Opening a node in an environment that a test can replace.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "lib/replication/link.h"
#include "lib/util/runtime.h"
#include "qs/proxy.h"
#include "qs/replica.h"
#include "qs/store.h"

namespace rocksdb {
class Env;
}

namespace qs::internal {

// What tests replace. The defaults are the real runtime, file system and network.
struct NodeEnvironment {
  Runtime* runtime = &Runtime::System();
  rocksdb::Env* env = nullptr;
  Dialer dialer = nullptr;
};

absl::StatusOr<std::unique_ptr<Store>> OpenStore(const StoreOptions& options,
                                                 const NodeEnvironment& environment);
absl::StatusOr<std::unique_ptr<Replica>> OpenReplica(const ReplicaOptions& options,
                                                     const NodeEnvironment& environment);
absl::StatusOr<std::unique_ptr<Proxy>> OpenProxy(const ProxyOptions& options,
                                                 const NodeEnvironment& environment);

// Creates a replica's directory and has `fill` load it. After a failure it is empty again.
absl::Status FillNewReplica(const std::string& dir, absl::FunctionRef<absl::Status(Core&)> fill);

}  // namespace qs::internal
