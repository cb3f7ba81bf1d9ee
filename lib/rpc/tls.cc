#include "lib/rpc/tls.h"

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_certificate_verifier.h>
#include <grpcpp/security/tls_credentials_options.h>

#include "lib/rpc/server/client_certificates.h"
#include "lib/rpc/server/tls_files.h"
#include "lib/util/status.h"

// Newer gRPC deprecates these ways to set a provider, and Debian 12's has no others.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace qs::internal {
namespace {

namespace experimental = grpc::experimental;

using Provider = experimental::FileWatcherCertificateProvider;
using Request = experimental::TlsCustomVerificationCheckRequest;

// Accepts or refuses the peer, once the handshake is done.
using PeerCheck = std::function<grpc::Status(const TlsFiles&, Request&)>;

// It owns the TLS files, because it is the only object of ours that gRPC keeps for exactly as long
// as gRPC reads them.
class Verifier final : public experimental::ExternalCertificateVerifier {
 public:
  Verifier(std::unique_ptr<TlsFiles> files, std::shared_ptr<Provider> provider, PeerCheck check)
      : files_(std::move(files)), provider_(std::move(provider)), check_(std::move(check)) {}

  bool Verify(Request* request, std::function<void(grpc::Status)>, grpc::Status* status) override {
    *status = check_(*files_, *request);
    return true;
  }
  void Cancel(Request*) override {}

 private:
  const std::unique_ptr<TlsFiles> files_;
  const std::shared_ptr<Provider> provider_;  // It must stop before the files go.
  const PeerCheck check_;
};

std::shared_ptr<Provider> NewProvider(const TlsFiles& files) {
  constexpr unsigned kRefreshSeconds = 1;
  return std::make_shared<Provider>(files.identity_path(), files.identity_path(),
                                    files.authorities_path(), kRefreshSeconds);
}

void Configure(experimental::TlsCredentialsOptions& options, std::unique_ptr<TlsFiles> files,
               const std::shared_ptr<Provider>& provider, PeerCheck check) {
  if (!files->identity_path().empty()) options.watch_identity_key_cert_pairs();
  if (!files->authorities_path().empty()) options.watch_root_certs();
  options.set_certificate_verifier(
      Verifier::Create<Verifier>(std::move(files), provider, std::move(check)));
}

// Checks the host name, as gRPC does by default. gRPC has verified the chain already.
grpc::Status CheckServerName(const TlsFiles&, Request& request) {
  grpc::Status status;
  const bool done = experimental::HostNameCertificateVerifier().Verify(
      &request, [](const grpc::Status&) {}, &status);
  return done ? status : grpc::Status(grpc::INTERNAL, "the server's name went unchecked");
}

PeerCheck ClientCheck(RefusalReporter report) {
  return [report = std::move(report), certificates = std::make_shared<ClientCertificates>()](
             const TlsFiles& files, Request& request) {
    const auto view = [](const grpc::string_ref& text) {
      return std::string_view(text.data(), text.size());
    };
    const auto refusal = certificates->Verify(*files.context(), view(request.peer_cert()),
                                              view(request.peer_cert_full_chain()));
    if (!refusal) return grpc::Status();
    report(refusal->caller, refusal->cause);
    return grpc::Status(grpc::UNAUTHENTICATED, refusal->cause);
  };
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
  QS_ASSIGN_OR_RETURN(auto files, TlsFiles::Open(tls, tls.ca_file, {}));
  const std::shared_ptr<Provider> provider = NewProvider(*files);
  experimental::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(provider);
  Configure(options, std::move(files), provider, CheckServerName);
  return experimental::TlsCredentials(options);
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(const TlsOptions& tls,
                                                                           Logger log,
                                                                           RefusalReporter report) {
  if (tls.cert_file.empty()) return grpc::InsecureServerCredentials();
  QS_ASSIGN_OR_RETURN(auto files, TlsFiles::Open(tls, tls.client_ca_file, std::move(log)));
  const std::shared_ptr<Provider> provider = NewProvider(*files);
  experimental::TlsServerCredentialsOptions options(provider);
  PeerCheck check = [](const TlsFiles&, Request&) { return grpc::Status(); };
  if (!tls.client_ca_file.empty()) {
    // The check requires a certificate and verifies it, before any call can arrive.
    options.set_cert_request_type(GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_BUT_DONT_VERIFY);
    check = ClientCheck(std::move(report));
  }
  Configure(options, std::move(files), provider, std::move(check));
  return experimental::TlsServerCredentials(options);
}

}  // namespace qs::internal
