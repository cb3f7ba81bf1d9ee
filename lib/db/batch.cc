#include "lib/db/batch.h"

#include <algorithm>

#include "lib/util/status.h"
#include "qs/batch.h"

namespace qs {
namespace internal {

absl::Status ValidateOperation(std::string_view key, std::optional<std::string_view> value) {
  if (key.empty()) return absl::InvalidArgumentError("a key must not be empty");
  if (key.size() > kMaxKeyBytes) {
    return absl::InvalidArgumentError(
        fmt::format("key {} has {} bytes; the limit is {}", Quote(key), key.size(), kMaxKeyBytes));
  }
  if (!value || value->size() <= kMaxValueBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format("the value of {} has {} bytes; the limit is {}",
                                                Quote(key), value->size(), kMaxValueBytes));
}

absl::Status ValidateBatchSize(size_t bytes) {
  if (bytes <= kMaxBatchBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      fmt::format("the batch has {} bytes; the limit is {}", bytes, kMaxBatchBytes));
}

absl::Status ValidateLifetime(std::string_view key, absl::Duration ttl) {
  if (ttl > absl::ZeroDuration()) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format("the time to live of {} must be positive, not {}",
                                                Quote(key), absl::FormatDuration(ttl)));
}

absl::Status ValidatePrefix(std::string_view prefix) {
  if (prefix.size() <= kMaxKeyBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format("prefix {} has {} bytes; the limit is {}",
                                                Quote(prefix), prefix.size(), kMaxKeyBytes));
}

// Each of them may read much of the log while it holds up all other writes. Prefix deletes need no
// such limit: those that overlap are merged, so together they read each key at most once.
absl::Status ValidatePrefixConditions(size_t count) {
  if (count <= kMaxPrefixConditions) return absl::OkStatus();
  return absl::InvalidArgumentError(
      fmt::format("the batch has more than {} conditions on prefixes; use fewer, shorter prefixes",
                  kMaxPrefixConditions));
}

absl::Status ValidateNote(std::string_view what, std::string_view text) {
  if (text.size() <= kMaxMessageBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      fmt::format("the {} has {} bytes; the limit is {}", what, text.size(), kMaxMessageBytes));
}

absl::Status CheckAllowed(std::span<const std::string> allowed_prefixes, std::string_view key) {
  const auto covers = [key](const std::string& prefix) { return key.starts_with(prefix); };
  if (allowed_prefixes.empty() || std::ranges::any_of(allowed_prefixes, covers)) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      fmt::format("{} lies outside the prefixes that this token may write", Quote(key)));
}

absl::Status VisitChanges(const Batch& batch,
                          absl::FunctionRef<absl::Status(const BatchChange&)> visit) {
  auto lifetime = batch.lifetimes().begin();
  auto deletion = batch.prefix_deletes().begin();
  for (size_t i = 0;; ++i) {
    for (; deletion != batch.prefix_deletes().end() && deletion->operations_before == i;
         ++deletion) {
      QS_RETURN_IF_ERROR(visit({.key = deletion->prefix, .prefix = true}));
    }
    if (i == batch.operations().size()) return absl::OkStatus();
    BatchChange change{batch.operations()[i].key, batch.operations()[i].value};
    if (lifetime != batch.lifetimes().end() && lifetime->operation == i) {
      change.ttl = lifetime++->ttl;
    }
    QS_RETURN_IF_ERROR(visit(change));
  }
}

}  // namespace internal

Batch& Batch::Put(std::string_view key, std::string_view value) {
  operations_.push_back({std::string(key), std::string(value)});
  size_bytes_ += key.size() + value.size();
  return *this;
}

Batch& Batch::Put(std::string_view key, std::string_view value, absl::Duration ttl) {
  if (ttl != absl::InfiniteDuration()) lifetimes_.push_back({operations_.size(), ttl});
  return Put(key, value);
}

Batch& Batch::DeletePrefix(std::string_view prefix) {
  prefix_deletes_.push_back({std::string(prefix), operations_.size()});
  size_bytes_ += internal::PrefixCost(prefix);
  return *this;
}

Batch& Batch::Delete(std::string_view key) {
  operations_.push_back({std::string(key), std::nullopt});
  size_bytes_ += key.size();
  return *this;
}

Batch& Batch::RequireIndex(std::string_view key, Index index) {
  conditions_.push_back({std::string(key), index});
  size_bytes_ += key.size();
  return *this;
}

Batch& Batch::RequireUnchanged(std::string_view prefix, Index since) {
  prefix_conditions_.push_back({std::string(prefix), since});
  size_bytes_ += internal::PrefixCost(prefix);
  return *this;
}

Batch& Batch::SetMessage(std::string_view message) {
  message_ = message;
  return *this;
}

Batch& Batch::SetAuthor(std::string_view author) {
  author_ = author;
  return *this;
}

absl::Status Batch::Validate() const {
  for (const Condition& condition : conditions_) {
    QS_RETURN_IF_ERROR(internal::ValidateOperation(condition.key, std::nullopt));
  }
  for (const auto& [key, value] : operations_) {
    QS_RETURN_IF_ERROR(internal::ValidateOperation(key, value));
  }
  for (const auto& [operation, ttl] : lifetimes_) {
    QS_RETURN_IF_ERROR(internal::ValidateLifetime(operations_[operation].key, ttl));
  }
  for (const PrefixDelete& deletion : prefix_deletes_) {
    QS_RETURN_IF_ERROR(internal::ValidatePrefix(deletion.prefix));
  }
  QS_RETURN_IF_ERROR(internal::ValidatePrefixConditions(prefix_conditions_.size()));
  for (const PrefixCondition& condition : prefix_conditions_) {
    QS_RETURN_IF_ERROR(internal::ValidatePrefix(condition.prefix));
  }
  QS_RETURN_IF_ERROR(internal::ValidateNote("author", author_));
  QS_RETURN_IF_ERROR(internal::ValidateNote("message", message_));
  return internal::ValidateBatchSize(size_bytes_);
}

}  // namespace qs
