#include "tests/api/certificates.h"

#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <stdexcept>

namespace qs::test {
namespace {

constexpr int64_t kDaySeconds = 86'400;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

void Check(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL could not make a certificate");
}

template <typename Write>
std::string SavePem(const std::string& path, Write write) {
  const Owned<BIO> memory(BIO_new(BIO_s_mem()), BIO_free_all);
  Check(write(memory.get()) == 1);
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(memory.get(), &data);
  return WriteFile(path, {data, size});
}

}  // namespace

struct Authority::Identity {
  Identity(const std::string& common_name, int serial, bool expired) {
    Check(key && certificate);
    X509* x509 = certificate.get();
    X509_set_version(x509, X509_VERSION_3);
    ASN1_INTEGER_set(X509_get_serialNumber(x509), serial);
    X509_gmtime_adj(X509_getm_notBefore(x509), -2 * kDaySeconds);
    X509_gmtime_adj(X509_getm_notAfter(x509), expired ? -kDaySeconds : kDaySeconds);
    X509_set_pubkey(x509, key.get());
    X509_NAME_add_entry_by_txt(X509_get_subject_name(x509), "CN", MBSTRING_UTF8,
                               reinterpret_cast<const unsigned char*>(common_name.c_str()), -1, -1,
                               0);
  }

  void Extend(int id, const std::string& value) const {
    const Owned<X509_EXTENSION> extension(X509V3_EXT_conf_nid(nullptr, nullptr, id, value.c_str()),
                                          X509_EXTENSION_free);
    Check(extension && X509_add_ext(certificate.get(), extension.get(), -1) == 1);
  }

  std::string SaveSignedBy(const Identity& issuer, const std::string& path) const {
    X509_set_issuer_name(certificate.get(), X509_get_subject_name(issuer.certificate.get()));
    Check(X509_sign(certificate.get(), issuer.key.get(), EVP_sha256()) > 0);
    return SavePem(path, [&](BIO* out) { return PEM_write_bio_X509(out, certificate.get()); });
  }

  Owned<EVP_PKEY> key{EVP_EC_gen("P-256"), EVP_PKEY_free};
  Owned<X509> certificate{X509_new(), X509_free};
};

Authority::Authority() : identity_(std::make_unique<Identity>(GenerateToken(), 1, false)) {
  identity_->Extend(NID_basic_constraints, "critical,CA:TRUE");
  identity_->SaveSignedBy(*identity_, ca_file());
}

Authority::~Authority() = default;

TlsOptions Authority::Issue(const std::string& common_name, const std::string& alternative_names,
                            bool expired) {
  const Identity leaf(common_name, 1 + ++issued_, expired);
  if (!alternative_names.empty()) leaf.Extend(NID_subject_alt_name, alternative_names);
  const std::string stem = dir_ / std::to_string(issued_);
  const auto write_key = [&](BIO* out) {
    return PEM_write_bio_PrivateKey(out, leaf.key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  };
  return {.cert_file = leaf.SaveSignedBy(*identity_, stem + ".pem"),
          .key_file = SavePem(stem + ".key", write_key)};
}

}  // namespace qs::test
