#include <openssl/crypto.h>

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "lib/rpc/server/token_file.h"
#include "lib/util/address.h"
#include "lib/util/status.h"
#include "qs/security.h"

namespace qs {
namespace {

using internal::Quote;
using internal::TokenLine;

std::string AsAuthor(const std::string& name) { return name.substr(0, kMaxMessageBytes); }

bool SameToken(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

absl::Status Denied(std::string_view who, std::string_view database, Right right,
                    std::string_view remedy) {
  return absl::PermissionDeniedError(fmt::format("this {} may not {} database {}; {}", who,
                                                 right == Right::kRead ? "read" : "write",
                                                 Quote(database), remedy));
}

class FilePolicy final : public AccessPolicy {
 public:
  FilePolicy(std::unique_ptr<internal::TokenFile> tokens, TlsOptions tls)
      : tokens_(std::move(tokens)), tls_(std::move(tls)) {}

  absl::Status Check(std::string_view authorization, const std::vector<std::string>& peer_names,
                     std::string_view database, Right right) override {
    if (right == Right::kRead) {
      if (tokens_ == nullptr) return absl::OkStatus();
      return VisitLines(authorization, database, right, [](const TokenLine& /*line*/) {});
    }
    QS_ASSIGN_OR_RETURN(const Grant grant, CheckWriter(authorization, peer_names, database));
    if (grant.prefixes.empty()) return absl::OkStatus();
    return absl::PermissionDeniedError(
        "this token may write only under some prefixes, and this call takes one without prefix=");
  }

  absl::StatusOr<Grant> CheckWriter(std::string_view authorization,
                                    const std::vector<std::string>& peer_names,
                                    std::string_view database) override {
    if (tokens_ == nullptr) return CheckCertificate(peer_names, database);
    // A token may be on several lines, and then has the rights of them all.
    Grant grant;
    bool any_key = false;
    int first_line = 0;
    QS_RETURN_IF_ERROR(
        VisitLines(authorization, database, Right::kWrite, [&](const TokenLine& line) {
          if (first_line == 0) first_line = line.number;
          if (grant.name.empty()) grant.name = line.name;
          any_key |= line.prefixes.empty();
          grant.prefixes.insert(grant.prefixes.end(), line.prefixes.begin(), line.prefixes.end());
        }));
    if (any_key) grant.prefixes.clear();
    if (grant.name.empty() && !peer_names.empty()) grant.name = AsAuthor(peer_names.front());
    // Even a hash of the token would let every reader test guesses of it.
    if (grant.name.empty()) grant.name = fmt::format("token-line-{}", first_line);
    return grant;
  }

 private:
  absl::StatusOr<Grant> CheckCertificate(const std::vector<std::string>& peer_names,
                                         std::string_view database) const {
    if (tls_.client_ca_file.empty()) return Grant();
    const auto name = std::ranges::find_first_of(peer_names, tls_.writers);
    if (name != peer_names.end()) return Grant{AsAuthor(*name), {}};
    return Denied("certificate", database, Right::kWrite,
                  "list its name among the server's TLS writers");
  }

  // Visits the lines that give the token this right, and fails if there is none.
  absl::Status VisitLines(std::string_view authorization, std::string_view database, Right right,
                          absl::FunctionRef<void(const TokenLine&)> visit) {
    constexpr std::string_view kScheme = "Bearer ";
    if (!absl::StartsWithIgnoreCase(internal::AbslView(authorization), "Bearer ")) {
      return absl::UnauthenticatedError("this server needs a token");
    }
    bool known = false;
    bool allowed = false;
    const auto lines = tokens_->lines();
    for (const TokenLine& line : *lines) {
      if (!SameToken(line.token, authorization.substr(kScheme.size()))) continue;
      known = true;
      if ((right == Right::kRead ? line.read : line.write) &&
          (line.databases.empty() ||
           std::ranges::find(line.databases, database) != line.databases.end())) {
        allowed = true;
        visit(line);
      }
    }
    if (allowed) return absl::OkStatus();
    if (!known) return absl::UnauthenticatedError("this server does not know the token");
    return Denied("token", database, right,
                  "its line in the server's token file gives its rights, as in TOKEN read,write");
  }

  const std::unique_ptr<internal::TokenFile> tokens_;
  const TlsOptions tls_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<AccessPolicy>> AccessPolicy::Open(std::string_view listen,
                                                                 const Security& security) {
  QS_ASSIGN_OR_RETURN(const internal::Address address, internal::Address::Parse(listen));
  const TlsOptions& tls = security.tls;
  if (tls.cert_file.empty() && !(tls.client_ca_file.empty() && tls.key_file.empty())) {
    return absl::InvalidArgumentError("a server with TLS settings needs its own certificate");
  }
  if (!tls.writers.empty() && (tls.client_ca_file.empty() || !security.token_file.empty())) {
    return absl::InvalidArgumentError(
        "TLS writers apply only with client certificates and without a token file");
  }
  if (!security.insecure && !address.is_unix() && security.token_file.empty() &&
      tls.client_ca_file.empty()) {
    return absl::FailedPreconditionError(fmt::format(
        "refusing to serve {} to anyone: give a token file or require client certificates, use a "
        "unix socket, or set insecure",
        listen));
  }
  if (!security.insecure && !address.is_local() && tls.cert_file.empty()) {
    return absl::FailedPreconditionError(fmt::format(
        "refusing to serve {}, which is not loopback, without TLS: give a certificate or set "
        "insecure",
        listen));
  }
  std::unique_ptr<internal::TokenFile> tokens;
  if (!security.token_file.empty()) {
    const bool exposed = !address.is_local() && !security.insecure;
    QS_ASSIGN_OR_RETURN(tokens, internal::TokenFile::Open(security.token_file, exposed));
  }
  return std::make_unique<FilePolicy>(std::move(tokens), tls);
}

}  // namespace qs
