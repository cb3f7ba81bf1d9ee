// The calling side of the two calls that change who leads.
#pragma once

#include <functional>
#include <memory>

#include "lib/rpc/client/connection.h"
#include "lib/storage/lineage.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

v1::Generation GenerationOf(const Lineage& lineage);

// `done` must not block.
void ExchangeGeneration(const std::shared_ptr<Connection>& connection, const v1::Generation& known,
                        Deadline deadline,
                        std::function<void(absl::StatusOr<v1::Generation>)> done);
absl::StatusOr<v1::Generation> ExchangeGeneration(const std::shared_ptr<Connection>& connection,
                                                  const v1::Generation& known, Deadline deadline);

// `timeout` limits only the wait for a first answer, since the node reads all its data.
absl::StatusOr<uint64_t> CallPromote(const std::shared_ptr<Connection>& connection,
                                     uint64_t min_generation, absl::Duration timeout);

}  // namespace qs::internal
