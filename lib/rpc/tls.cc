#include "lib/rpc/tls.h"

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>

#include "lib/base/status.h"

// Newer gRPC deprecates these ways to set a provider, and Debian 12's has no others.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace qs::internal {
namespace {

namespace experimental = grpc::experimental;

absl::Status Unusable(std::string_view what, const std::string& path) {
  std::array<char, 256> reason{};
  ERR_error_string_n(ERR_get_error(), reason.data(), reason.size());
  ERR_clear_error();
  return absl::InvalidArgumentError(
      fmt::format("cannot use {} as a TLS {}: {}", Quote(path), what, reason.data()));
}

// gRPC accepts any files, and then fails every handshake without saying why.
absl::Status CheckFiles(const TlsOptions& tls, const std::string& authorities) {
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key must be given together");
  }
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()),
                                                                  SSL_CTX_free);
  if (context == nullptr) return absl::InternalError("OpenSSL cannot start");
  // OpenSSL would otherwise ask on the host's terminal for an encrypted key's password.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  if (!authorities.empty() && SSL_CTX_load_verify_file(context.get(), authorities.c_str()) != 1) {
    return Unusable("certificate authority", authorities);
  }
  if (tls.cert_file.empty()) return absl::OkStatus();
  if (SSL_CTX_use_certificate_chain_file(context.get(), tls.cert_file.c_str()) != 1) {
    return Unusable("certificate", tls.cert_file);
  }
  if (SSL_CTX_use_PrivateKey_file(context.get(), tls.key_file.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return Unusable("key for that certificate", tls.key_file);
  }
  return absl::OkStatus();
}

std::shared_ptr<experimental::CertificateProviderInterface> Provider(
    const TlsOptions& tls, const std::string& authorities) {
  constexpr unsigned kRefreshSeconds = 2;
  return std::make_shared<experimental::FileWatcherCertificateProvider>(
      tls.key_file, tls.cert_file, authorities, kRefreshSeconds);
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(const TlsOptions& tls) {
  if (tls.ca_file.empty()) {
    if (tls.cert_file.empty() && tls.key_file.empty() && tls.server_name.empty()) {
      return grpc::InsecureChannelCredentials();
    }
    return absl::InvalidArgumentError(
        "a client with TLS settings needs the authority (CA file) that signs the servers' "
        "certificates");
  }
  QS_RETURN_IF_ERROR(CheckFiles(tls, tls.ca_file));
  experimental::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(Provider(tls, tls.ca_file));
  options.watch_root_certs();
  if (!tls.cert_file.empty()) options.watch_identity_key_cert_pairs();
  return experimental::TlsCredentials(options);
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(const TlsOptions& tls) {
  if (tls.cert_file.empty()) return grpc::InsecureServerCredentials();
  QS_RETURN_IF_ERROR(CheckFiles(tls, tls.client_ca_file));
  experimental::TlsServerCredentialsOptions options(Provider(tls, tls.client_ca_file));
  options.watch_identity_key_cert_pairs();
  if (!tls.client_ca_file.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return experimental::TlsServerCredentials(options);
}

}  // namespace qs::internal
