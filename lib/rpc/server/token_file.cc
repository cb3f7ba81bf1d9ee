#include "lib/rpc/server/token_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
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
constexpr size_t kMaxNameBytes = 255;
constexpr size_t kMaxTokenBytes = 4096;  // gRPC allows 8 KiB of metadata.

std::string TooShort(size_t shortest) {
  return fmt::format(
      "a token of fewer than {} characters can be guessed; make one with `openssl rand -hex 16`",
      shortest);
}

// A field after the rights: a database, name=NAME or prefix=PREFIX.
absl::Status ParseField(std::string_view field, TokenLine& entry) {
  constexpr std::string_view kName = "name=";
  constexpr std::string_view kPrefix = "prefix=";
  if (field.starts_with(kName)) {
    const std::string_view name = field.substr(kName.size());
    QS_RETURN_IF_ERROR(Require({
        {entry.name.empty(), "a line takes only one name="},
        {!name.empty() && name.size() <= kMaxNameBytes &&
             std::ranges::none_of(name, absl::ascii_iscntrl),
         "name= takes 1 to 255 printable characters, with no space after the ="},
        // Otherwise a comma in place of a space would leave the token without its limit.
        {name.find('=') == std::string_view::npos,
         "a name has no =; separate the fields by spaces"},
        {name.find(entry.token) == std::string_view::npos ||
             entry.token.size() < kShortestExposedToken,
         "every reader sees the name, so it must not hold the token"},
    }));
    entry.name = name;
  } else if (field.starts_with(kPrefix)) {
    std::string& prefix = entry.prefixes.emplace_back();
    // An empty prefix would allow every key, and is more likely a variable that was never set.
    QS_RETURN_IF_ERROR(Require({
        {absl::CUnescape(AbslView(field.substr(kPrefix.size())), &prefix),
         "prefix= has a bad escape; write a backslash as \\\\ and any other byte as in \\040"},
        {!prefix.empty() && prefix.size() <= kMaxKeyBytes,
         "prefix= takes 1 to 4096 bytes, with no space after the ="},
    }));
  } else {
    QS_RETURN_IF_ERROR(Require({{ValidateDatabaseName(field).ok(),
                                 "after the rights, expected database names, name=NAME or "
                                 "prefix=PREFIX, with spaces between"}}));
    entry.databases.emplace_back(field);
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenLine> ParseLine(const std::vector<std::string>& fields, bool exposed) {
  TokenLine entry{fields[0]};
  if (entry.token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(entry.token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        "a token is up to 4096 printable ASCII characters; is the file saved as UTF-8?");
  }
  if (exposed && entry.token.size() < kShortestExposedToken) {
    return absl::InvalidArgumentError(TooShort(kShortestExposedToken));
  }
  if (fields.size() == 1) return entry;
  entry.read = false;
  for (const absl::string_view right : absl::StrSplit(fields[1], ',')) {
    const std::string name = absl::AsciiStrToLower(right);
    if (name != "read" && name != "write") {
      return absl::InvalidArgumentError(
          "after the token and a space, expected read, write or read,write");
    }
    (name == "read" ? entry.read : entry.write) = true;
  }
  if (fields.size() > 2 && entry.read != entry.write &&
      absl::AsciiStrToLower(fields[2]) == (entry.read ? "write" : "read")) {
    return absl::InvalidArgumentError(
        "join the rights with a comma, as read,write; a database that is named like a right must "
        "not be listed first");
  }
  for (size_t i = 2; i < fields.size(); ++i) QS_RETURN_IF_ERROR(ParseField(fields[i], entry));
  if (!entry.prefixes.empty() && !entry.write) {
    return absl::InvalidArgumentError(
        "prefix= limits only writes, and this token may only read; reading is granted by database");
  }
  return entry;
}

// Appends the good lines, and returns the first fault.
absl::Status Read(const std::string& path, bool exposed, std::vector<TokenLine>& lines) {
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
    absl::StatusOr<TokenLine> entry = ParseLine(fields, exposed);
    status.Update(Annotate(entry.status(), fmt::format("line {}", number)));
    if (entry.ok()) lines.emplace_back(*std::move(entry)).number = number;
  }
  if (lines.empty()) status.Update(absl::InvalidArgumentError("it holds no token"));
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenFile>> TokenFile::Open(const std::string& path, bool exposed) {
  std::vector<TokenLine> lines;
  QS_RETURN_IF_ERROR(Annotate(Read(path, exposed, lines), "token file " + Quote(path)));
  std::error_code ignored;
  return std::unique_ptr<TokenFile>(
      new TokenFile(std::filesystem::absolute(path, ignored), exposed, std::move(lines)));
}

std::shared_ptr<const std::vector<TokenLine>> TokenFile::lines() {
  MutexLock lock(mu_);
  if (reread_at_.passed()) {
    auto lines = std::make_shared<std::vector<TokenLine>>();
    const absl::Status read = Read(path_, exposed_, *lines);
    if (!absl::IsUnavailable(read)) lines_ = std::move(lines);
    // A bad file may be one that is being rewritten, so it is read again sooner.
    reread_at_ = Deadline::After(absl::Milliseconds(read.ok() ? 900 : lines_->empty() ? 0 : 50));
  }
  return lines_;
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
  const std::shared_ptr<const std::vector<TokenLine>> all = lines();
  return all->empty() ? std::nullopt : std::optional(all->front().token);
}

}  // namespace qs::internal

namespace qs {

std::vector<std::string> TokenFileWarnings(const std::string& path) {
  std::vector<std::string> warnings;
  const auto warn = [&](std::string_view fault) {
    warnings.push_back(fmt::format("token file {}: {}", internal::Quote(path), fault));
  };
  std::vector<internal::TokenLine> lines;
  if (const absl::Status read = internal::Read(path, /*exposed=*/false, lines); !read.ok()) {
    warn(internal::Message(read));
  }
  const auto guessable = std::ranges::find_if(lines, [](const internal::TokenLine& entry) {
    return entry.token.size() < internal::kShortestAdvisedToken;
  });
  if (guessable != lines.end()) {
    warn(fmt::format("line {}: {}", guessable->number,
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
