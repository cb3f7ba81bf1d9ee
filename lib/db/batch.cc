#include "lib/db/batch.h"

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
  size_bytes_ += prefix.size();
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
  size_bytes_ += prefix.size();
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
  return internal::ValidateBatchSize(size_bytes_);
}

}  // namespace qs
