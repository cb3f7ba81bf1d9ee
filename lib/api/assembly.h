// Puts the parts of each role together.
#pragma once

#include <memory>

#include "lib/base/clock.h"
#include "lib/replication/link.h"
#include "qs/proxy.h"
#include "qs/replica.h"
#include "qs/store.h"

namespace rocksdb {
class Env;
}

namespace qs::internal {

// What tests replace. The defaults are the real clock, file system and network.
struct Surroundings {
  Clock* clock = &Clock::System();
  rocksdb::Env* env = nullptr;
  Dialer dialer = nullptr;
};

absl::StatusOr<std::unique_ptr<Store>> OpenStore(const StoreOptions& options,
                                                 const Surroundings& surroundings);
absl::StatusOr<std::unique_ptr<Replica>> OpenReplica(const ReplicaOptions& options,
                                                     const Surroundings& surroundings);
absl::StatusOr<std::unique_ptr<Proxy>> OpenProxy(const ProxyOptions& options,
                                                 const Surroundings& surroundings);

}  // namespace qs::internal
