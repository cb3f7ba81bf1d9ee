#include "lib/rpc/server/tls_files.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "lib/util/logging.h"

namespace qs::internal {
namespace {

enum Part : uint8_t { kCertificate, kKey, kAuthorities };
constexpr std::array kPartNames = {"certificate", "key for that certificate",
                                   "certificate authority"};
constexpr size_t kMaxFileMib = 16;

std::string PathOf(const Descriptor& file) {
  return file.is_open() ? fmt::format("/proc/self/fd/{}", file.get()) : "";
}

// gRPC reads again if the time of modification changes meanwhile, so each version has its own.
absl::StatusOr<Descriptor> InMemory(const std::string& contents, time_t version) {
  Descriptor file(memfd_create("qs-tls", MFD_CLOEXEC));
  const std::array<timespec, 2> times = {{{version, 0}, {version, 0}}};
  if (!file.is_open() ||
      write(file.get(), contents.data(), contents.size()) !=
          static_cast<ssize_t>(contents.size()) ||
      futimens(file.get(), times.data()) != 0 || access(PathOf(file).c_str(), R_OK) != 0) {
    return absl::UnavailableError("cannot copy the TLS files to /proc/self/fd: " + LastError());
  }
  return file;
}

// Keeps the descriptor's number, since that is part of the path from which gRPC reads.
absl::Status Replace(Descriptor& file, Descriptor next) {
  if (!file.is_open()) {
    file = std::move(next);
  } else if (dup3(next.get(), file.get(), O_CLOEXEC) < 0) {
    return absl::UnavailableError("cannot replace the copy of a TLS file: " + LastError());
  }
  return absl::OkStatus();
}

std::string OpenSslError() {
  std::array<char, 256> reason{};
  ERR_error_string_n(ERR_get_error(), reason.data(), reason.size());
  ERR_clear_error();
  return reason.data();
}

}  // namespace

TlsFiles::TlsFiles(Parts paths, Logger log)
    : paths_(std::move(paths)),
      log_(std::move(log)),
      refresher_(Runtime::System(), absl::Seconds(1), [this] { Refresh(); }) {}

absl::StatusOr<std::unique_ptr<TlsFiles>> TlsFiles::Open(const TlsOptions& tls,
                                                         const std::string& authorities,
                                                         Logger log) {
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key must be given together");
  }
  std::unique_ptr<TlsFiles> files(
      new TlsFiles({tls.cert_file, tls.key_file, authorities}, std::move(log)));
  QS_RETURN_IF_ERROR(files->Load());
  files->refresher_.Request();
  return files;
}

std::string TlsFiles::identity_path() const { return PathOf(identity_); }
std::string TlsFiles::authorities_path() const { return PathOf(authorities_); }

std::shared_ptr<SSL_CTX> TlsFiles::context() const {
  MutexLock lock(mu_);
  return context_;
}

absl::Status TlsFiles::Load() {
  const auto unusable = [this](Part part, std::string_view reason) {
    return absl::InvalidArgumentError(fmt::format("cannot use {} as a TLS {}: {}",
                                                  Quote(paths_[part]), kPartNames[part], reason));
  };
  Parts contents;
  for (const Part part : {kCertificate, kKey, kAuthorities}) {
    if (paths_[part].empty()) continue;
    absl::StatusOr<std::string> read = ReadSmallFile(paths_[part], kMaxFileMib);
    if (!read.ok()) return unusable(part, Message(read.status()));
    contents[part] = *std::move(read);
  }
  if (version_ > 0 && contents == contents_) return absl::OkStatus();

  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (context == nullptr) return absl::InternalError("OpenSSL cannot start");
  // OpenSSL would otherwise ask on the host's terminal for an encrypted key's password.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  Descriptor authorities;
  if (!paths_[kAuthorities].empty()) {
    QS_ASSIGN_OR_RETURN(authorities, InMemory(contents[kAuthorities], version_ + 1));
    if (SSL_CTX_load_verify_file(context.get(), PathOf(authorities).c_str()) != 1) {
      return unusable(kAuthorities, OpenSslError());
    }
  }
  Descriptor identity;
  if (!paths_[kCertificate].empty()) {
    std::string both = contents[kCertificate];
    if (contents[kKey] != both) both += "\n" + contents[kKey];
    QS_ASSIGN_OR_RETURN(identity, InMemory(both, version_ + 1));
    const std::string path = PathOf(identity);
    if (SSL_CTX_use_certificate_chain_file(context.get(), path.c_str()) != 1) {
      return unusable(kCertificate, OpenSslError());
    }
    if (SSL_CTX_use_PrivateKey_file(context.get(), path.c_str(), SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(context.get()) != 1) {
      return unusable(kKey, OpenSslError());
    }
  }
  if (identity.is_open()) QS_RETURN_IF_ERROR(Replace(identity_, std::move(identity)));
  if (authorities.is_open()) QS_RETURN_IF_ERROR(Replace(authorities_, std::move(authorities)));
  contents_ = std::move(contents);
  ++version_;
  MutexLock lock(mu_);
  context_ = context;
  return absl::OkStatus();
}

void TlsFiles::Refresh() {
  const time_t before = version_;
  const absl::Status loaded = Load();
  if (std::exchange(last_load_, loaded) != loaded && !loaded.ok()) {
    Log(log_, LogLevel::kWarning, "keeping the old gRPC certificate: " + Message(loaded));
  }
  if (version_ != before) Log(log_, LogLevel::kInfo, "reloaded the gRPC certificate");
}

}  // namespace qs::internal
