// The names of roles and of databases.
#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "lib/util/status.h"
#include "qs/archive.h"
#include "qs/security.h"
#include "qs/types.h"

namespace qs {

std::string_view RoleName(Role role) {
  switch (role) {
    case Role::kRoot:
      return "root";
    case Role::kReplica:
      return "replica";
    case Role::kProxy:
      return "proxy";
  }
  return "unknown";
}

absl::Status ValidateDatabaseName(std::string_view name) {
  constexpr size_t kMaxBytes = 255;
  bool valid = name.size() <= kMaxBytes;
  for (const absl::string_view part : absl::StrSplit(std::string(name), '/')) {
    valid &= !part.empty() && part != "." && part != ".." &&
             std::all_of(part.begin(), part.end(), [](char c) {
               return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
             });
  }
  if (valid) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format(
      "{} is not a database name: use up to 255 letters, digits, '.', '_' and '-', in parts joined "
      "by '/' that are not empty, \".\" or \"..\"",
      internal::Quote(name)));
}

bool IsArchiveUrl(std::string_view address) {
  return absl::StartsWithIgnoreCase(internal::AbslView(address), "s3://") ||
         absl::StartsWithIgnoreCase(internal::AbslView(address), "file://");
}

}  // namespace qs
