// A listener's certificate, which follows changes to its files.
#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/security.h"

namespace qs::program {

// Not thread-safe.
class TlsContext {
 public:
  static absl::StatusOr<std::unique_ptr<TlsContext>> Open(const TlsOptions& options);

  // The caller frees it. Null if memory ran out. While the files are unusable, as they are halfway
  // through a renewal, it has the last good certificate.
  SSL* NewConnection();

 private:
  explicit TlsContext(TlsOptions options) : options_(std::move(options)) {}
  absl::Status Load();

  TlsOptions options_;
  std::shared_ptr<SSL_CTX> context_;
  std::string file_versions_;  // Of the files in `context_`.
  absl::Status last_load_;
  absl::Time checked_ = absl::InfinitePast();
};

// Why the handshake on `connection` ended with OpenSSL's `error`.
std::string HandshakeFailure(const SSL* connection, int error);

// The subject alternative and common names of a client certificate that the handshake verified.
std::vector<std::string> PeerNames(const SSL* connection);

}  // namespace qs::program
