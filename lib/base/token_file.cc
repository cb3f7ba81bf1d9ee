#include "lib/base/token_file.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/base/status.h"
#include "qs/security.h"

namespace qs::internal {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 20;
constexpr size_t kMaxTokenBytes = 4096;  // gRPC allows 8 KiB of metadata.

absl::StatusOr<Grant> ParseLine(const std::vector<std::string>& fields) {
  Grant grant{fields[0]};
  if (grant.token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(grant.token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        "a token is up to 4096 printable ASCII characters; is the file saved as UTF-8?");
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
  grant.databases.assign(fields.begin() + 2, fields.end());
  for (const std::string& database : grant.databases) {
    if (!ValidateDatabaseName(database).ok()) {
      return absl::InvalidArgumentError("after the rights, expected database names and spaces");
    }
  }
  return grant;
}

// Appends the grants of the good lines, and returns the first fault.
absl::Status Read(const std::string& path, std::vector<Grant>& grants) {
  std::ifstream file(path, std::ios::binary);
  std::string contents;
  for (char c = 0; contents.size() <= kMaxFileBytes && file.get(c);) contents.push_back(c);
  if (contents.size() > kMaxFileBytes) return absl::InvalidArgumentError("it is above 1 MiB");
  if (!file.eof()) return absl::FailedPreconditionError(std::generic_category().message(errno));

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
    absl::StatusOr<Grant> grant = ParseLine(fields);
    status.Update(Annotate(grant.status(), fmt::format("line {}", number)));
    if (grant.ok()) grants.push_back(*std::move(grant));
  }
  if (grants.empty()) status.Update(absl::InvalidArgumentError("it holds no token"));
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenFile>> TokenFile::Open(const std::string& path) {
  std::vector<Grant> grants;
  QS_RETURN_IF_ERROR(Annotate(Read(path, grants), "token file " + Quote(path)));
  std::error_code ignored;
  return std::unique_ptr<TokenFile>(new TokenFile(std::filesystem::absolute(path, ignored)));
}

std::shared_ptr<const std::vector<Grant>> TokenFile::grants() {
  MutexLock lock(mu_);
  if (reread_at_.passed()) {
    auto grants = std::make_shared<std::vector<Grant>>();
    // A fault may be a rewrite caught halfway, so it is not believed for long.
    const bool clean = Read(path_, *grants).ok();
    reread_at_ = Deadline::After(absl::Milliseconds(clean ? 900 : grants->empty() ? 0 : 50));
    grants_ = std::move(grants);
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
