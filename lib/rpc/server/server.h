// The gRPC server behind qs::Server.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "qs/server.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<Server>> StartServer(const ServerOptions& options,
                                                    const std::map<std::string, Node*>& databases);

}  // namespace qs::internal
