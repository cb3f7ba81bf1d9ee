#pragma once

#include "absl/status/status.h"
#include "lib/replication/link.h"

namespace qs::internal {

class Database;

// A component that answers fetches in place of the node's history, which a proxy lacks.
class FetchServer {
 public:
  virtual ~FetchServer() = default;
  virtual absl::Status Serve(const Database& database, const v1::FetchRequest& request,
                             v1::FetchReply& reply) = 0;
};

}  // namespace qs::internal
