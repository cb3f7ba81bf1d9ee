#include "lib/db/prepared_batch.h"

#include <algorithm>

#include "lib/db/batch.h"
#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {

std::string& PreparedBatch::BlockFor(size_t bytes) {
  constexpr size_t kHeaderBytes = 16;
  constexpr size_t kLargestSharedBlock = size_t{256} << 10;
  const size_t needed = bytes + kHeaderBytes;
  if (!blocks_.empty() && blocks_.back().capacity() - blocks_.back().size() >= needed) {
    return blocks_.back();
  }
  // A large value gets a block of its own, which leaves the room in the last block to small ones.
  const bool own = needed > kLargestSharedBlock / 16;
  std::string& block = own ? blocks_.emplace_front() : blocks_.emplace_back();
  block.reserve(own ? needed : std::clamp(size_bytes_, needed, kLargestSharedBlock));
  return block;
}

PreparedBatch::Slot PreparedBatch::SlotAt(const std::string& block, size_t start,
                                          std::string_view key) {
  return {block.data() + start, static_cast<uint32_t>(key.size()),
          static_cast<uint32_t>(block.size() - start - key.size())};
}

absl::Status PreparedBatch::Add(std::string_view key, std::optional<std::string_view> value) {
  QS_RETURN_IF_ERROR(ValidateOperation(key, value));
  QS_RETURN_IF_ERROR(ValidateBatchSize(size_bytes_ += key.size() + value.value_or("").size()));
  std::string_view stored = value.value_or("");
  // A record needs an index to be decoded. The real one is known only inside the commit.
  ValueId id{.index = 1, .length = static_cast<uint32_t>(stored.size())};
  std::optional<std::string> frame;
  if (value && stored.size() >= compression_.min_bytes) {
    frame = Compress(stored, compression_.level);
  }
  if (frame) {
    stored = *frame;
    id.encoding = Encoding::kZstd;
    ++encodes_.count;
    encodes_.input_bytes += id.length;
    encodes_.output_bytes += stored.size();
  }
  id.checksum = Checksum(stored);

  std::string& block = BlockFor(key.size() + stored.size());
  const size_t start = block.size();
  const size_t capacity = block.capacity();
  block.append(key);
  if (value) Record{id, stored}.AppendTo(block);
  QS_DCHECK(block.capacity() == capacity);  // Earlier slots point into the block.
  mutations_.push_back(SlotAt(block, start, key));
  return absl::OkStatus();
}

absl::Status PreparedBatch::Require(std::string_view key, Index index) {
  QS_RETURN_IF_ERROR(ValidateOperation(key, std::nullopt));
  QS_RETURN_IF_ERROR(ValidateBatchSize(size_bytes_ += key.size()));
  std::string& block = BlockFor(key.size());
  const size_t start = block.size();
  block.append(key);
  PutVarint(block, index);
  conditions_.push_back(SlotAt(block, start, key));
  return absl::OkStatus();
}

void PreparedBatch::Sort() {
  for (std::vector<Slot>* slots : {&mutations_, &conditions_}) {
    if (!std::ranges::is_sorted(*slots, {}, &Slot::key)) {
      std::ranges::stable_sort(*slots, {}, &Slot::key);
    }
  }
  // Going backwards, the first of each run is the last change to its key.
  const auto end = std::unique(mutations_.rbegin(), mutations_.rend(),
                               [](const Slot& a, const Slot& b) { return a.key() == b.key(); });
  mutations_.erase(mutations_.begin(), end.base());
}

Mutation PreparedBatch::mutation(size_t i, Index index) const {
  const Slot& slot = mutations_[i];
  if (slot.rest().empty()) return {slot.key(), std::nullopt};
  Record record = *Record::Decode(slot.rest());  // Add encoded it.
  record.id.index = index;
  return {slot.key(), record};
}

PreparedBatch::Condition PreparedBatch::condition(size_t i) const {
  return {conditions_[i].key(), ByteReader(conditions_[i].rest()).Varint()};
}

bool PreparedBatch::HasCondition(std::string_view key) const {
  return std::ranges::binary_search(conditions_, key, {}, &Slot::key);
}

}  // namespace qs::internal
