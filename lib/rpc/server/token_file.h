// The token file that <qs/security.h> describes. No message quotes its contents.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/address.h"
#include "lib/util/mutex.h"
#include "qs/security.h"

namespace qs::internal {

struct TokenLine {
  std::string token;
  bool read = true;
  bool write = false;
  std::vector<std::string> databases = {};  // Empty for all.
  std::string name = {};
  std::vector<std::string> prefixes = {};  // Empty for all keys.
  int number = 0;
};

// Thread-safe.
class TokenFile {
 public:
  // Fails on a bad line, naming its number, or if there is no token. For a server that is
  // `exposed` to other machines, a line with a token that is easy to guess is bad.
  static absl::StatusOr<std::unique_ptr<TokenFile>> Open(const std::string& path,
                                                         bool exposed = false);
  // A client's, or null if it has none. Refused if its token would leave the machine in clear.
  static absl::StatusOr<std::unique_ptr<TokenFile>> OpenToSend(const Address& server,
                                                               const Security& security);

  // As of at most a second ago. Here a bad line is skipped: a typo locks out one token and not the
  // whole fleet, and cannot keep a revoked token alive. While a shortage keeps the file from being
  // read, its last contents stand.
  std::shared_ptr<const std::vector<TokenLine>> lines();
  // The token that a client sends.
  std::optional<std::string> first();

 private:
  TokenFile(std::string path, bool exposed, std::vector<TokenLine> lines)
      : path_(std::move(path)),
        exposed_(exposed),
        lines_(std::make_shared<std::vector<TokenLine>>(std::move(lines))) {}

  const std::string path_;
  const bool exposed_;
  Mutex mu_;
  std::shared_ptr<const std::vector<TokenLine>> lines_ ABSL_GUARDED_BY(mu_);
  Deadline reread_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

}  // namespace qs::internal
