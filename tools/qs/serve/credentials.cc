#include "serve/credentials.h"

#include <set>

#include "absl/time/clock.h"
#include "net/tls.h"
#include "qs/metrics.h"
#include "qs/security.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {

CertificateExpiries::CertificateExpiries(const ResolvedSettings& resolved) {
  const Settings& process = resolved.process;
  files_.insert({{process.tls_cert, {"tls-cert", process.tls_key}},
                 {process.tls_client_ca, {"tls-client-ca", ""}}});
  for (const auto& [name, settings] : resolved.databases) {
    files_.insert({{settings.tls_ca, {"tls-ca", ""}},
                   {settings.etcd_cert, {"etcd-cert", settings.etcd_key}},
                   {settings.etcd_ca, {"etcd-ca", ""}},
                   {settings.consul_ca, {"consul-ca", ""}}});
  }
  files_.erase("");
  Read();
}

const std::map<std::string, CertificateExpiries::File>& CertificateExpiries::Read() {
  for (auto& [path, file] : files_) {
    const bool authorities = file.key_file.empty();
    const absl::StatusOr<absl::Time> expiry = CertificateExpiry(path, authorities);
    if (expiry.ok() &&
        (authorities || TlsContext::Open({.cert_file = path, .key_file = file.key_file}).ok())) {
      file.expiry = *expiry;
    }
  }
  return files_;
}

absl::Status CertificateExpiries::Check() {
  for (const auto& [path, file] : Read()) {
    if (file.expiry > absl::Now()) continue;
    return Invalid("{}: the certificate in {} expired at {}", file.setting, path,
                   absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", file.expiry, absl::UTCTimeZone()));
  }
  return absl::OkStatus();
}

void LogTokenWarnings(const ResolvedSettings& resolved, const std::string& except) {
  std::set<std::string> paths = {resolved.process.token_file};
  for (const auto& [name, settings] : resolved.databases) {
    paths.insert({settings.upstream_token_file, settings.consul_token_file});
  }
  for (const std::string& path : paths) {
    if (path.empty() || path == except) continue;
    for (const std::string& warning : TokenFileWarnings(path)) Log(LogLevel::kWarning, warning);
  }
}

}  // namespace qs::program
