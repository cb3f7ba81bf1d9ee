// The data as the event loop may read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "qs/front_end.h"
#include "resp/queries.h"

namespace qs::program {

// Any error from this only means that a worker has to answer instead.
class MemorySource final : public Source {
 public:
  // Larger replies would keep the loop from its other connections.
  static constexpr size_t kMaxReplyBytes = size_t{1} << 20;

  // Values go through `buffer`. One key needs no `pin`, and can then be read during a commit too.
  MemorySource(Node* node, bool pin, StoredEntry& buffer)
      : Source(node, kMaxReplyBytes), buffer_(buffer) {
    if (node == nullptr) return;
    reader_.emplace(*node);
    if (pin) reader_->PinIndex();
  }

  absl::StatusOr<std::optional<std::string_view>> Value(std::string_view key) override {
    // Values count even if the reply has only their length, since each is copied.
    if (!reader_ || copied_bytes_ > kMaxReplyBytes) return NotInMemory();
    const MemoryReader::Answer answer = reader_->Get(key, buffer_);
    if (answer == MemoryReader::Answer::kUnknown) return NotInMemory();
    if (answer == MemoryReader::Answer::kAbsent) return std::nullopt;
    copied_bytes_ += buffer_.bytes.size();
    return buffer_.bytes;
  }
  absl::StatusOr<bool> Exists(std::string_view key) override {
    const absl::StatusOr<std::optional<std::string_view>> value = Value(key);
    if (!value.ok()) return value.status();
    return value->has_value();
  }
  absl::StatusOr<std::optional<absl::Time>> Expiry(std::string_view) override {
    return NotInMemory();
  }
  absl::StatusOr<uint64_t> CountKeys() override { return NotInMemory(); }
  absl::StatusOr<ScanPage> Scan(const ScanRequest&) override { return NotInMemory(); }

 private:
  static absl::Status NotInMemory() { return absl::UnavailableError(""); }

  std::optional<MemoryReader> reader_;
  StoredEntry& buffer_;
  size_t copied_bytes_ = 0;
};

}  // namespace qs::program
