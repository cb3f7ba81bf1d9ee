#include "serve/credentials.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "absl/time/clock.h"
#include "http/tls.h"
#include "qs/security.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {
namespace {

// Of each certificate in the file.
std::vector<absl::Time> ReadExpiries(const std::string& path) {
  std::vector<absl::Time> expiries;
  const std::unique_ptr<BIO, decltype(&BIO_free)> file(BIO_new_file(path.c_str(), "re"), BIO_free);
  while (file != nullptr) {
    const std::unique_ptr<X509, decltype(&X509_free)> certificate(
        PEM_read_bio_X509_AUX(file.get(), nullptr, nullptr, nullptr), X509_free);
    tm time = {};
    if (!certificate || ASN1_TIME_to_tm(X509_get0_notAfter(certificate.get()), &time) != 1) break;
    expiries.push_back(absl::FromTM(time, absl::UTCTimeZone()));
  }
  ERR_clear_error();
  return expiries;
}

}  // namespace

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
    const std::vector<absl::Time> expiries = ReadExpiries(path);
    if (expiries.empty()) continue;
    if (file.key_file.empty()) {
      file.expiry = std::ranges::max(expiries);
    } else if (TlsContext::Open({.cert_file = path, .key_file = file.key_file}).ok()) {
      file.expiry = std::ranges::min(expiries);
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
