// What all the calls of one server share.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "lib/rpc/server/call_authorizer.h"
#include "lib/rpc/server/call_limits.h"
#include "lib/rpc/server/health_state.h"
#include "lib/rpc/server/snapshot_table.h"
#include "lib/rpc/server/worker_pool.h"
#include "lib/util/read_limiter.h"

namespace qs::internal {

// Each kind of work has a pool of its own, so that a flood of one kind delays no other.
enum class Lane : uint8_t {
  kReads,
  kWatches,
  kReplication,
  kWrites,  // And whatever else may wait for a commit or for etcd.
  kBulk,    // Reads that may take minutes.
  kStatus,
  // The rest of a read that already holds memory, which other reads may be waiting for.
  kFinishing,
};

// Every part is thread-safe.
struct ServerParts {
  ServerParts(const ServerOptions& options, CallAuthorizer call_authorizer)
      : authorizer(std::move(call_authorizer)), limits(options) {}

  WorkerPool& pool(Lane lane) { return pools[static_cast<size_t>(lane)]; }

  const CallAuthorizer authorizer;
  CallLimits limits;
  ReadLimiter read_memory;
  // A relay's own readers may hold `read_memory` while they wait for a fetch. If fetches needed it
  // too, two relays could deadlock.
  ReadLimiter fetch_memory;
  SnapshotTable snapshots;
  HealthState health;
  std::atomic<bool> shutting_down = false;
  // In the order of Lane.
  std::array<WorkerPool, 7> pools = {{{"qs-reads", 8, 256},
                                      {"qs-watches", 4, 32},
                                      {"qs-replication", 8, 64},
                                      {"qs-writes", 8, 0},
                                      {"qs-bulk", 4, 64},
                                      {"qs-status", 2, 0},
                                      {"qs-finishing", 4, 64}}};
};

}  // namespace qs::internal
