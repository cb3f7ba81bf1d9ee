// DNS look-ups, by c-ares. Both block, for a few seconds at most.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/patience.h"
#include "qs/discovery.h"

namespace qs::internal {

// `server` is "IP:port", or empty for the system's.
absl::StatusOr<std::vector<Endpoint>> LookUpHost(const std::string& host, int port,
                                                 const std::string& server, const Halt& halt);
absl::StatusOr<std::vector<Endpoint>> LookUpSrv(const std::string& name, const std::string& server,
                                                const Halt& halt);

}  // namespace qs::internal
