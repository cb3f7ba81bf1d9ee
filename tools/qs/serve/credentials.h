// Looks for trouble to come in the certificates and token files that the settings name.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "serve/resolve.h"

namespace qs::program {

// Not thread-safe.
class CertificateExpiries {
 public:
  struct File {
    std::string setting;
    std::string key_file;  // Empty for authorities.
    // A chain expires with its first certificate to do so, and a list of authorities with its last.
    absl::Time expiry = absl::InfiniteFuture();
  };

  explicit CertificateExpiries(const ResolvedSettings& resolved);

  // By path. A file that has become unusable keeps its time, since its old contents stay in force.
  const std::map<std::string, File>& Read();
  // Fails if one has expired.
  absl::Status Check();

 private:
  std::map<std::string, File> files_;
};

// For every token file but `except`.
void LogTokenWarnings(const ResolvedSettings& resolved, const std::string& except);

}  // namespace qs::program
