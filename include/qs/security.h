// Who may connect to a server, and how a client proves who it is.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "qs/batch.h"

namespace qs {

// Files are PEM. New connections pick up changed files within a few seconds. While the files are
// unusable, as when only the key has been renewed, the last usable ones stay in force.
struct TlsOptions {
  // A server's certificate, which turns TLS on; or the one that a client presents.
  std::string cert_file = {};
  std::string key_file = {};

  // Client: the authorities that sign the servers' certificates. Turns TLS on.
  std::string ca_file = {};
  // Client: the name to expect in the certificate, if not the host in the address.
  std::string server_name = {};

  // Server: require client certificates that these authorities signed. Any such client may read.
  std::string client_ca_file = {};
  // Server: the certificate names (subject alternative or common) that may also write.
  std::vector<std::string> writers = {};
};

struct Security {
  // One token a line; blank lines and lines that start with # are skipped:
  //
  //   TOKEN                       may read every database
  //   TOKEN write                 may write every database
  //   TOKEN read,write dns flags  may read and write these two
  //   TOKEN write name=ci prefix=app/ prefix=job/
  //                               writes as "ci", and only under these prefixes
  //
  // A server accepts them all and, with a token file, takes rights from it alone. A client sends
  // the first. Both notice a changed file within a second. Off loopback, a server accepts no token
  // of fewer than 8 characters.
  std::string token_file = {};
  TlsOptions tls = {};
  // Allows a TCP server without authentication, and plain text off loopback.
  bool insecure = false;
};

// What is unwise or wrong in a token file: a short token, a bad line, or a mode that lets every
// user in. Never quotes a token. A Server logs these for its own file, as they arise.
std::vector<std::string> TokenFileWarnings(const std::string& path);

enum class Right : uint8_t { kRead, kWrite };

// Who a caller is, and where it may write. Prefixes never limit reading, which is by database.
struct Grant {
  // The author of its writes: its token's name, or else its certificate's, or else "token-line-N"
  // for the token on line N of the file. Empty on a server that asks for neither.
  std::string name;
  std::vector<std::string> prefixes;  // With none, it may write any key.

  // PermissionDenied, naming the key, if a change or condition of `batch` reaches outside them.
  absl::Status Check(const Batch& batch) const;
};

// The rules that Server applies, for hosts that serve the data over a protocol of their own.
// Thread-safe.
class AccessPolicy {
 public:
  // Fails if the token file is unusable, or if `security` is too weak for `listen`: TCP needs a
  // token file or client certificates, and off loopback it needs TLS.
  static absl::StatusOr<std::unique_ptr<AccessPolicy>> Open(std::string_view listen,
                                                            const Security& security);
  virtual ~AccessPolicy() = default;

  // `authorization` is the request's header ("Bearer TOKEN") or empty. `peer_names` come from a
  // client certificate that the caller has verified. Returns Unauthenticated or PermissionDenied,
  // and never quotes the token.
  virtual absl::Status Check(std::string_view authorization,
                             const std::vector<std::string>& peer_names, std::string_view database,
                             Right right) = 0;

  // The same check for Right::kWrite, which also says who the caller is. A token that is limited to
  // prefixes passes only this one, since Check cannot enforce them.
  virtual absl::StatusOr<Grant> CheckWriter(std::string_view authorization,
                                            const std::vector<std::string>& peer_names,
                                            std::string_view database) {
    const absl::Status status = Check(authorization, peer_names, database, Right::kWrite);
    return status.ok() ? absl::StatusOr<Grant>(Grant()) : status;
  }
};

// A name has up to 255 letters, digits, '.', '_' and '-', in parts joined by '/'. No part is
// empty, "." or "..".
absl::Status ValidateDatabaseName(std::string_view name);

}  // namespace qs
