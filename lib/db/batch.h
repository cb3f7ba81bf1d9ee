// For those who take a batch one operation at a time: its limits, and its changes in order.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "qs/batch.h"

namespace qs::internal {

// These give InvalidArgument, and name the limit.
absl::Status ValidateOperation(std::string_view key, std::optional<std::string_view> value);
absl::Status ValidateBatchSize(size_t bytes);
absl::Status ValidateLifetime(std::string_view key, absl::Duration ttl);
absl::Status ValidatePrefix(std::string_view prefix);
absl::Status ValidatePrefixConditions(size_t count);
// What a prefix counts towards kMaxBatchBytes. If an empty one were free, a batch could hold any
// number of them.
inline size_t PrefixCost(std::string_view prefix) { return prefix.empty() ? 1 : prefix.size(); }
// `what` is "author" or "message".
absl::Status ValidateNote(std::string_view what, std::string_view text);

// PermissionDenied unless `key` starts with one of `allowed_prefixes`, or there are none. A whole
// prefix is allowed by the same test, since its keys all start with it.
absl::Status CheckAllowed(std::span<const std::string> allowed_prefixes, std::string_view key);

// One of a batch's changes. It views the batch.
struct BatchChange {
  std::string_view key;
  std::optional<std::string_view> value = {};  // None for a delete.
  absl::Duration ttl = absl::InfiniteDuration();
  bool prefix = false;  // It deletes every key that starts with `key`.
};

// Visits the changes in the order in which they were added, up to the first error.
absl::Status VisitChanges(const Batch& batch,
                          absl::FunctionRef<absl::Status(const BatchChange&)> visit);

}  // namespace qs::internal
