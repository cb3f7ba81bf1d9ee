#pragma once

#include <string>

#include "lib/replication/link.h"
#include "qs/security.h"

namespace qs::internal {

// Reaches `database` on other nodes over gRPC.
Dialer GrpcDialer(Security security, std::string database);

}  // namespace qs::internal
