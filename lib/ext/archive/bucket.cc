#include "lib/ext/archive/bucket.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lib/ext/archive/format.h"
#include "lib/util/status.h"
#include "qs/archive.h"
#include "qs/security.h"

namespace qs {
namespace internal {
namespace {

constexpr absl::string_view kS3 = "s3://";
constexpr absl::string_view kFile = "file://";

bool IsBucketName(const std::string& name) {
  return absl::ascii_isalnum(name[0]) && std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
         });
}

// `folder` is empty or ends with a slash.
absl::StatusOr<std::shared_ptr<Bucket>> OpenFolder(const std::string& url,
                                                   const std::string& folder) {
  if (absl::StartsWithIgnoreCase(url, "file:///")) {
    return OpenFileBucket(fmt::format("{}/{}", url.substr(kFile.size()), folder));
  }
  std::vector<std::string> parts;
  if (absl::StartsWithIgnoreCase(url, kS3)) {
    parts = absl::StrSplit(url.substr(kS3.size()), '/', absl::SkipEmpty());
  }
  const auto is_dots = [](const std::string& part) { return part == "." || part == ".."; };
  if (parts.empty() || !IsBucketName(parts[0]) || std::ranges::any_of(parts, is_dots)) {
    // What comes before an @ is probably a secret.
    return absl::InvalidArgumentError(
        absl::StrContains(url, '@')
            ? "an archive's URL takes no credentials; use the AWS environment variables or a "
              "profile"
            : Quote(url) + " is not an archive; write s3://BUCKET/PREFIX or file:///DIR");
  }
  parts.push_back(folder);
  return OpenS3Bucket(parts[0], absl::StrJoin(parts.begin() + 1, parts.end(), "/"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Bucket>> Bucket::Open(const std::string& url,
                                                     const std::string& database) {
  QS_RETURN_IF_ERROR(ValidateDatabaseName(database));
  if (absl::StrContains(database + "/", "/CURRENT/")) {
    return absl::InvalidArgumentError("no part of an archived database's name may be CURRENT");
  }
  return OpenFolder(url, database + "/");
}

}  // namespace internal

absl::Status ValidateArchiveUrl(const std::string& url) {
  return internal::Bucket::Open(url, std::string(kDefaultDatabase)).status();
}

absl::StatusOr<std::vector<std::string>> ListArchivedDatabases(const std::string& url) {
  QS_ASSIGN_OR_RETURN(const auto top, internal::OpenFolder(url, ""));
  const internal::CancellationToken never;
  QS_ASSIGN_OR_RETURN(const auto objects, top->List({.nested = true}, {never, /*attempts=*/8}));
  const std::string suffix = fmt::format("/{}", internal::kCurrent);
  std::vector<std::string> names;
  for (const internal::Bucket::Listed& object : objects) {
    if (!object.name.ends_with(suffix)) continue;
    std::string name = object.name.substr(0, object.name.size() - suffix.size());
    if (ValidateDatabaseName(name).ok()) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace qs
