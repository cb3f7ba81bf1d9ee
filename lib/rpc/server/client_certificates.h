// Verifies the certificates that clients present. gRPC can do that, but keeps the cause of a
// failure to itself, and the client sees only a closed socket.
#pragma once

#include <openssl/types.h>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/util/mutex.h"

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
  Certificates IntermediatesOf(const X509& leaf);
  void RememberIntermediates(const X509& leaf, const X509_STORE_CTX& verified);

  Mutex mu_;
  // A resumed session has the client's certificate without its chain, and gRPC does not say
  // whether a session was resumed. So chains are kept, by the fingerprint of their own leaf.
  std::map<std::string, Certificates> intermediates_ ABSL_GUARDED_BY(mu_);
  std::deque<std::string> oldest_first_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
