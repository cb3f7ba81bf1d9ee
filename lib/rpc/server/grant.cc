#include <algorithm>

#include "lib/util/status.h"
#include "qs/security.h"

namespace qs {

absl::Status Grant::Check(const Batch& batch) const {
  if (prefixes.empty()) return absl::OkStatus();
  // A whole prefix is allowed by the same test as a key, since its keys all start with it.
  const auto check = [this](std::string_view key) {
    const auto covers = [key](const std::string& prefix) { return key.starts_with(prefix); };
    if (std::ranges::any_of(prefixes, covers)) return absl::OkStatus();
    return absl::PermissionDeniedError(fmt::format(
        "{} lies outside the prefixes that this token may write", internal::Quote(key)));
  };
  for (const auto& operation : batch.operations()) QS_RETURN_IF_ERROR(check(operation.key));
  for (const auto& condition : batch.conditions()) QS_RETURN_IF_ERROR(check(condition.key));
  for (const auto& deletion : batch.prefix_deletes()) QS_RETURN_IF_ERROR(check(deletion.prefix));
  for (const auto& condition : batch.prefix_conditions()) {
    QS_RETURN_IF_ERROR(check(condition.prefix));
  }
  return absl::OkStatus();
}

}  // namespace qs
