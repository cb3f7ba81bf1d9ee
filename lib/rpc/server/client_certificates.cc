#include "lib/rpc/server/client_certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <array>
#include <utility>

#include "lib/util/status.h"

namespace qs::internal {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string Describe(const X509& certificate) {
  std::array<char, 200> subject{};
  X509_NAME_oneline(X509_get_subject_name(&certificate), subject.data(), subject.size());
  return "the client " + Quote(subject.data());
}

// Empty if it cannot be computed.
std::string Fingerprint(const X509& certificate) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (X509_digest(&certificate, EVP_sha256(), digest.data(), &size) != 1) return {};
  return {digest.begin(), digest.begin() + size};
}

}  // namespace

ClientCertificates::Certificates ClientCertificates::Parse(std::string_view pem) {
  Certificates all;
  if (pem.empty()) return all;
  const Owned<BIO> input(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all);
  while (X509* next = PEM_read_bio_X509(input.get(), nullptr, nullptr, nullptr)) {
    all.emplace_back(next, X509_free);
  }
  ERR_clear_error();  // The end of the input counts as one.
  return all;
}

std::optional<ClientCertificates::Refusal> ClientCertificates::Verify(const SSL_CTX& context,
                                                                      std::string_view certificate,
                                                                      std::string_view chain) {
  const Certificates leaf = Parse(certificate);
  if (leaf.empty()) return Refusal{"a client", "it presented no certificate"};
  const Certificates offered = chain.empty() ? IntermediatesOf(*leaf[0]) : Parse(chain);
  const Owned<STACK_OF(X509)> untrusted(sk_X509_new_null(),
                                        [](STACK_OF(X509) * stack) { sk_X509_free(stack); });
  for (const auto& intermediate : offered) sk_X509_push(untrusted.get(), intermediate.get());

  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  int error = X509_V_ERR_OUT_OF_MEM;
  if (check != nullptr &&
      X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(&context), leaf[0].get(),
                          untrusted.get()) == 1 &&
      X509_STORE_CTX_set_default(check.get(), "ssl_client") == 1) {
    X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(check.get()),
                                     SSL_CTX_get_security_level(&context));
    // An authority need not be a root.
    X509_STORE_CTX_set_flags(check.get(), X509_V_FLAG_PARTIAL_CHAIN);
    if (X509_verify_cert(check.get()) == 1) {
      RememberIntermediates(*leaf[0], *check);
      return std::nullopt;
    }
    error = X509_STORE_CTX_get_error(check.get());
  }
  ERR_clear_error();
  return Refusal{Describe(*leaf[0]), fmt::format("its certificate failed verification: {}",
                                                 X509_verify_cert_error_string(error))};
}

ClientCertificates::Certificates ClientCertificates::IntermediatesOf(const X509& leaf) {
  const std::string fingerprint = Fingerprint(leaf);
  MutexLock lock(mu_);
  const auto known = intermediates_.find(fingerprint);
  return known == intermediates_.end() ? Certificates() : known->second;
}

void ClientCertificates::RememberIntermediates(const X509& leaf, const X509_STORE_CTX& verified) {
  constexpr size_t kMostRemembered = 4096;
  const STACK_OF(X509)* chain = X509_STORE_CTX_get0_chain(&verified);
  Certificates used;
  for (int i = 1; i + 1 < sk_X509_num(chain); ++i) {
    X509* const intermediate = sk_X509_value(chain, i);
    if (X509_up_ref(intermediate) == 1) used.emplace_back(intermediate, X509_free);
  }
  const std::string fingerprint = Fingerprint(leaf);
  if (used.empty() || fingerprint.empty()) return;
  MutexLock lock(mu_);
  if (!intermediates_.insert_or_assign(fingerprint, std::move(used)).second) return;
  oldest_first_.push_back(fingerprint);
  if (oldest_first_.size() <= kMostRemembered) return;
  intermediates_.erase(oldest_first_.front());
  oldest_first_.pop_front();
}

}  // namespace qs::internal
