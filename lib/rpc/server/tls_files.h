// The last usable contents of a certificate, its key and its authorities.
#pragma once

#include <openssl/types.h>

#include <array>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "lib/util/descriptor.h"
#include "lib/util/tasks.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs::internal {

// gRPC takes new certificates only from files, and takes whatever it finds there: halfway through a
// renewal, a key that does not match, with which every handshake fails. So it is given copies in
// memory, which change only once OpenSSL has accepted the originals. Thread-safe.
class TlsFiles {
 public:
  // Follows `tls.cert_file`, `tls.key_file` and `authorities`, any of which may be unset.
  static absl::StatusOr<std::unique_ptr<TlsFiles>> Open(const TlsOptions& tls,
                                                        const std::string& authorities, Logger log);

  // These paths are good while this object lives, and empty for what is unset. The first has both
  // the certificate and the key, so that the two change in one step.
  std::string identity_path() const;
  std::string authorities_path() const;

  // What OpenSSL made of the copies.
  std::shared_ptr<SSL_CTX> context() const;

 private:
  // The certificate, the key and the authorities.
  using Parts = std::array<std::string, 3>;

  TlsFiles(Parts paths, Logger log);
  absl::Status Load();
  void Refresh();

  const Parts paths_;
  const Logger log_;
  // After Open, only the job changes these, and the descriptors keep their numbers.
  Parts contents_;
  Descriptor identity_;
  Descriptor authorities_;
  time_t version_ = 0;
  absl::Status last_load_;
  mutable Mutex mu_;
  std::shared_ptr<SSL_CTX> context_ ABSL_GUARDED_BY(mu_);
  PeriodicTask refresher_;
};

}  // namespace qs::internal
