// gRPC credentials from TlsOptions: plain text if those ask for no TLS.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "qs/security.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace qs::internal {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(const TlsOptions& tls);
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(const TlsOptions& tls);

}  // namespace qs::internal
