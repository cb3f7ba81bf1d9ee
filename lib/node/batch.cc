#include "qs/batch.h"

#include "lib/base/status.h"

namespace qs {
namespace {

absl::Status ValidateKey(std::string_view key) {
  if (key.empty()) return absl::InvalidArgumentError("a key must not be empty");
  if (key.size() <= kMaxKeyBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format("key {} has {} bytes; the limit is {}",
                                                internal::Quote(key), key.size(), kMaxKeyBytes));
}

}  // namespace

Batch& Batch::Put(std::string_view key, std::string_view value) {
  operations_.push_back({std::string(key), std::string(value)});
  size_bytes_ += key.size() + value.size();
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

absl::Status Batch::Validate() const {
  for (const Condition& condition : conditions_) QS_RETURN_IF_ERROR(ValidateKey(condition.key));
  for (const auto& [key, value] : operations_) {
    QS_RETURN_IF_ERROR(ValidateKey(key));
    if (value && value->size() > kMaxValueBytes) {
      return absl::InvalidArgumentError(fmt::format("the value of {} has {} bytes; the limit is {}",
                                                    internal::Quote(key), value->size(),
                                                    kMaxValueBytes));
    }
  }
  if (size_bytes_ <= kMaxBatchBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      fmt::format("the batch has {} bytes; the limit is {}", size_bytes_, kMaxBatchBytes));
}

}  // namespace qs
