#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <system_error>

#include "absl/time/clock.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {
namespace {

// Changes when a file is rewritten or replaced.
std::string FileVersions(const TlsOptions& options) {
  std::string versions;
  for (const std::string& path : {options.cert_file, options.key_file, options.client_ca_file}) {
    struct stat info = {};
    if (stat(path.c_str(), &info) != 0) continue;
    versions += fmt::format("{} {} {}.{};", info.st_ino, info.st_size, info.st_ctim.tv_sec,
                            info.st_ctim.tv_nsec);
  }
  return versions;
}

absl::Status Unusable(std::string_view setting, const std::string& path) {
  const auto error = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_reason_error_string(error);
  return Invalid("{}: cannot use {}: {}", setting, path,
                 ERR_SYSTEM_ERROR(error) ? std::generic_category().message(ERR_GET_REASON(error))
                 : reason != nullptr     ? reason
                                         : "it is not PEM");
}

std::string ToString(const ASN1_STRING* text) {
  return {reinterpret_cast<const char*>(ASN1_STRING_get0_data(text)),
          static_cast<size_t>(ASN1_STRING_length(text))};
}

}  // namespace

absl::StatusOr<std::unique_ptr<TlsContext>> TlsContext::Open(const TlsOptions& options) {
  std::unique_ptr<TlsContext> context(new TlsContext(options));
  QS_RETURN_IF_ERROR(context->Load());
  return context;
}

absl::Status TlsContext::Load() {
  const std::string versions = FileVersions(options_);
  const std::shared_ptr<SSL_CTX> loaded(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* const context = loaded.get();
  if (context == nullptr) return absl::ResourceExhaustedError("cannot start OpenSSL");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // A resumed session would skip the check of a client's certificate.
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  // Otherwise an encrypted key would make the server ask its terminal for a password.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });

  if (SSL_CTX_use_certificate_chain_file(context, options_.cert_file.c_str()) != 1) {
    return Unusable("tls-cert", options_.cert_file);
  }
  if (SSL_CTX_use_PrivateKey_file(context, options_.key_file.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return Unusable("tls-key", options_.key_file);
  }
  if (!options_.client_ca_file.empty()) {
    if (SSL_CTX_load_verify_file(context, options_.client_ca_file.c_str()) != 1) {
      return Unusable("tls-client-ca", options_.client_ca_file);
    }
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
    // As for gRPC, the authority may be an intermediate one.
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
  }
  context_ = loaded;
  file_versions_ = versions;
  return absl::OkStatus();
}

SSL* TlsContext::NewConnection() {
  if (const absl::Time now = absl::Now(); absl::AbsDuration(now - checked_) >= absl::Seconds(1)) {
    checked_ = now;
    if (FileVersions(options_) != file_versions_) {
      // A failure is tried again, since its cause may be a shortage and not the files.
      const absl::Status loaded = Load();
      if (loaded.ok()) Log(LogLevel::kInfo, "reloaded a listener's certificate");
      if (std::exchange(last_load_, loaded) != loaded && !loaded.ok()) {
        Log(LogLevel::kWarning, "keeping the old certificate of a listener: " + Message(loaded));
      }
    }
  }
  return SSL_new(context_.get());
}

std::string HandshakeFailure(const SSL* connection, int error) {
  if (const auto result = SSL_get_verify_result(connection); result != X509_V_OK) {
    return fmt::format("its certificate failed verification: {}",
                       X509_verify_cert_error_string(result));
  }
  if (ERR_GET_REASON(error) == SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE) {
    return "it presented no certificate";
  }
  const char* reason = ERR_reason_error_string(error);
  return fmt::format("the TLS handshake failed: {}",
                     reason != nullptr ? reason : "no reason given");
}

std::vector<std::string> PeerNames(const SSL* connection) {
  std::vector<std::string> names;
  const X509* certificate = SSL_get0_peer_certificate(connection);
  if (certificate == nullptr) return names;
  auto* alternatives = static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr));
  for (int i = 0; i < sk_GENERAL_NAME_num(alternatives); ++i) {
    const GENERAL_NAME* name = sk_GENERAL_NAME_value(alternatives, i);
    if (name->type == GEN_DNS || name->type == GEN_URI || name->type == GEN_EMAIL) {
      names.push_back(ToString(name->d.ia5));
    }
  }
  GENERAL_NAMES_free(alternatives);
  const X509_NAME* subject = X509_get_subject_name(certificate);
  const int common = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
  if (common >= 0) {
    names.push_back(ToString(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, common))));
  }
  return names;
}

}  // namespace qs::program
