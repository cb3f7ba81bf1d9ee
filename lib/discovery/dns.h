// DNS look-ups, by c-ares. Both block, for a few seconds at most.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/retry_policy.h"
#include "qs/discovery.h"

namespace qs::internal {

// Also for Consul's services, which must be valid in DNS.
absl::Status ValidateServiceName(const std::string& name);

// `server` is "IP:port", or empty for the system's.
absl::StatusOr<std::vector<Endpoint>> LookUpHost(const std::string& host, int port,
                                                 const std::string& server,
                                                 const CancellationToken& cancellation);
absl::StatusOr<std::vector<Endpoint>> LookUpSrv(const std::string& name, const std::string& server,
                                                const CancellationToken& cancellation);

}  // namespace qs::internal
