// Verifies the certificates that clients present. gRPC can do that, but keeps the cause of a
// failure to itself, and the client sees only a closed socket.
#pragma once

#include <openssl/types.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/mutex.h"

namespace qs::internal {

// Thread-safe.
class ClientCertificates {
 public:
  struct Refusal {
    std::string caller;
    std::string cause;
  };

  // Nothing if `certificate` is good for a client under the authorities of `context`. It and the
  // `chain` that came with it are PEM, and may be empty. The handshake has proved that the client
  // holds the certificate's key.
  std::optional<Refusal> Verify(const SSL_CTX& context, std::string_view certificate,
                                std::string_view chain);

 private:
  using Certificates = std::vector<std::shared_ptr<X509>>;

  static Certificates Parse(std::string_view pem);
  Certificates KnownIntermediates();
  void RememberIntermediates(const X509_STORE_CTX& verified);

  Mutex mu_;
  // A resumed session has the client's certificate without its chain.
  Certificates intermediates_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
