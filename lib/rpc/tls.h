// gRPC credentials from TlsOptions: plain text if those ask for no TLS.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "qs/node.h"
#include "qs/security.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace qs::internal {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(const TlsOptions& tls);

// As Listener::ReportRefusedCredentials.
using RefusalReporter = std::function<void(std::string_view caller, std::string_view cause)>;

// gRPC may keep `log` and `report` for a while after the server has gone.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(const TlsOptions& tls,
                                                                           Logger log,
                                                                           RefusalReporter report);

}  // namespace qs::internal
