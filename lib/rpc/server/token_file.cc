#include "lib/rpc/server/token_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/util/descriptor.h"
#include "lib/util/status.h"
#include "qs/security.h"

namespace qs::internal {
namespace {

constexpr size_t kMaxFileMib = 1;
constexpr size_t kShortestExposedToken = 8;
constexpr size_t kShortestAdvisedToken = 16;
constexpr size_t kMaxTokenBytes = 4096;  // gRPC allows 8 KiB of metadata.

std::string TooShort(size_t shortest) {
  return fmt::format(
      "a token of fewer than {} characters can be guessed; make one with `openssl rand -hex 16`",
      shortest);
}

absl::StatusOr<Grant> ParseLine(const std::vector<std::string>& fields, bool exposed) {
  Grant grant{fields[0]};
  if (grant.token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(grant.token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        "a token is up to 4096 printable ASCII characters; is the file saved as UTF-8?");
  }
  if (exposed && grant.token.size() < kShortestExposedToken) {
    return absl::InvalidArgumentError(TooShort(kShortestExposedToken));
  }
  if (fields.size() == 1) return grant;
  grant.read = false;
  for (const absl::string_view right : absl::StrSplit(fields[1], ',')) {
    const std::string name = absl::AsciiStrToLower(right);
    if (name != "read" && name != "write") {
      return absl::InvalidArgumentError(
          "after the token and a space, expected read, write or read,write");
    }
    (name == "read" ? grant.read : grant.write) = true;
  }
  if (fields.size() > 2 && grant.read != grant.write &&
      absl::AsciiStrToLower(fields[2]) == (grant.read ? "write" : "read")) {
    return absl::InvalidArgumentError(
        "join the rights with a comma, as read,write; a database that is named like a right must "
        "not be listed first");
  }
  grant.databases.assign(fields.begin() + 2, fields.end());
  for (const std::string& database : grant.databases) {
    if (!ValidateDatabaseName(database).ok()) {
      return absl::InvalidArgumentError("after the rights, expected database names and spaces");
    }
  }
  return grant;
}

// Appends the grants of the good lines, and returns the first fault.
absl::Status Read(const std::string& path, bool exposed, std::vector<Grant>& grants) {
  QS_ASSIGN_OR_RETURN(std::string contents, ReadSmallFile(path, kMaxFileMib));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &contents);
  absl::Status status;
  int number = 0;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripPrefix(contents, "\xef\xbb\xbf"), '\n')) {
    ++number;
    std::vector<std::string> fields =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    fields.erase(std::ranges::find_if(fields, [](const std::string& f) { return f[0] == '#'; }),
                 fields.end());
    if (fields.empty()) continue;
    absl::StatusOr<Grant> grant = ParseLine(fields, exposed);
    status.Update(Annotate(grant.status(), fmt::format("line {}", number)));
    if (grant.ok()) grants.emplace_back(*std::move(grant)).line = number;
  }
  if (grants.empty()) status.Update(absl::InvalidArgumentError("it holds no token"));
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenFile>> TokenFile::Open(const std::string& path, bool exposed) {
  std::vector<Grant> grants;
  QS_RETURN_IF_ERROR(Annotate(Read(path, exposed, grants), "token file " + Quote(path)));
  std::error_code ignored;
  return std::unique_ptr<TokenFile>(
      new TokenFile(std::filesystem::absolute(path, ignored), exposed, std::move(grants)));
}

std::shared_ptr<const std::vector<Grant>> TokenFile::grants() {
  MutexLock lock(mu_);
  if (reread_at_.passed()) {
    auto grants = std::make_shared<std::vector<Grant>>();
    const absl::Status read = Read(path_, exposed_, *grants);
    if (!absl::IsUnavailable(read)) grants_ = std::move(grants);
    // A bad file may be one that is being rewritten, so it is read again sooner.
    reread_at_ = Deadline::After(absl::Milliseconds(read.ok() ? 900 : grants_->empty() ? 0 : 50));
  }
  return grants_;
}

absl::StatusOr<std::unique_ptr<TokenFile>> TokenFile::OpenToSend(const Address& server,
                                                                 const Security& security) {
  if (security.token_file.empty()) return nullptr;
  if (!server.is_local() && security.tls.ca_file.empty() && !security.insecure) {
    return absl::FailedPreconditionError(fmt::format(
        "refusing to send a token in clear to {}, which is not loopback: give a TLS authority "
        "(CA file) or set insecure",
        server.ToString()));
  }
  return Open(security.token_file);
}

std::optional<std::string> TokenFile::first() {
  const std::shared_ptr<const std::vector<Grant>> all = grants();
  return all->empty() ? std::nullopt : std::optional(all->front().token);
}

}  // namespace qs::internal

namespace qs {

std::vector<std::string> TokenFileWarnings(const std::string& path) {
  std::vector<std::string> warnings;
  const auto warn = [&](std::string_view fault) {
    warnings.push_back(fmt::format("token file {}: {}", internal::Quote(path), fault));
  };
  std::vector<internal::Grant> grants;
  if (const absl::Status read = internal::Read(path, /*exposed=*/false, grants); !read.ok()) {
    warn(internal::Message(read));
  }
  const auto guessable = std::ranges::find_if(grants, [](const internal::Grant& grant) {
    return grant.token.size() < internal::kShortestAdvisedToken;
  });
  if (guessable != grants.end()) {
    warn(fmt::format("line {}: {}", guessable->line,
                     internal::TooShort(internal::kShortestAdvisedToken)));
  }
  // Not an error, since Kubernetes mounts a secret like this unless it is told otherwise.
  if (struct stat info{};
      stat(path.c_str(), &info) == 0 && (info.st_mode & (S_IROTH | S_IWOTH)) != 0) {
    warn(fmt::format(
        "every user may {} it; run chmod o-rw on it, or give a Kubernetes secret defaultMode 0440",
        (info.st_mode & S_IWOTH) != 0 ? "change" : "read"));
  }
  return warnings;
}

}  // namespace qs
