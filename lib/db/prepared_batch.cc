#include "lib/db/prepared_batch.h"

#include <algorithm>
#include <numeric>

#include "lib/storage/engine.h"
#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// A record needs an index to be decoded, but the real one is known only inside the commit. Until
// then the index says what the record's `expires_micros` counts from.
constexpr Index kExpiresFromCommit = 1;
constexpr Index kExpiresFrom1970 = 2;

// The end of the year 9999, after which a time cannot be written as RFC 3339 has it.
constexpr int64_t kLatestExpiryMicros = 253'402'300'799'000'000;

}  // namespace

std::string& PreparedBatch::BlockFor(size_t bytes) {
  constexpr size_t kHeaderBytes = 24;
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

void PreparedBatch::AddMutation(std::string_view key, const std::optional<Record>& record) {
  std::string& block = BlockFor(key.size() + (record ? record->bytes->size() : 0));
  const size_t start = block.size();
  const size_t capacity = block.capacity();
  block.append(key);
  if (record) record->AppendTo(block);
  QS_DCHECK(block.capacity() == capacity);  // Earlier slots point into the block.
  mutations_.push_back(SlotAt(block, start, key));
}

std::string_view PreparedBatch::Keep(std::string_view prefix) {
  std::string& block = BlockFor(prefix.size());
  const size_t start = block.size();
  return std::string_view(block.append(prefix)).substr(start);
}

absl::Status PreparedBatch::Add(const BatchChange& change) {
  const auto& [key, value, ttl, prefix] = change;
  const bool expires = ttl != absl::InfiniteDuration();
  if (value ? prefix : expires) {
    return absl::InvalidArgumentError(fmt::format(
        "the change of {} is a put of a prefix, or a delete with a time to live", Quote(key)));
  }
  QS_RETURN_IF_ERROR(prefix ? ValidatePrefix(key) : ValidateOperation(key, value));
  if (expires) QS_RETURN_IF_ERROR(ValidateLifetime(key, ttl));
  QS_RETURN_IF_ERROR(Count(prefix ? PrefixCost(key) : key.size() + value.value_or("").size()));
  if (prefix) {
    prefix_deletes_.push_back({Keep(key), mutations_.size()});
    return absl::OkStatus();
  }
  if (!value) {
    AddMutation(key, std::nullopt);
    return absl::OkStatus();
  }
  std::string_view stored = *value;
  ValueId id{.index = kExpiresFromCommit, .length = static_cast<uint32_t>(stored.size())};
  std::optional<std::string> frame;
  if (stored.size() >= compression_.min_bytes) {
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
  const int64_t ttl_micros = expires ? std::max<int64_t>(absl::ToInt64Microseconds(ttl), 1) : 0;
  AddMutation(key, Record{id, stored, ttl_micros});
  return absl::OkStatus();
}

absl::Status PreparedBatch::AddAll(const Batch& batch) {
  QS_RETURN_IF_ERROR(batch.Validate());  // Before any time goes into compressing it.
  author_ = batch.author();
  message_ = batch.message();
  for (const auto& [key, index] : batch.conditions()) QS_RETURN_IF_ERROR(Require(key, index));
  for (const auto& [prefix, since] : batch.prefix_conditions()) {
    QS_RETURN_IF_ERROR(RequireUnchanged(prefix, since));
  }
  return VisitChanges(batch, [this](const BatchChange& change) { return Add(change); });
}

absl::Status PreparedBatch::Restore(std::string_view key, const StoredEntry& entry,
                                    int64_t expires_micros) {
  QS_RETURN_IF_ERROR(Count(key.size() + entry.length));
  ValueId id = ValueId::Of(entry);
  if (!id.Matches(entry.bytes)) {
    return absl::DataLossError(fmt::format("the earlier value of {} is damaged", Quote(key)));
  }
  id.index = kExpiresFrom1970;
  AddMutation(key, Record{id, entry.bytes, expires_micros});
  return absl::OkStatus();
}

absl::Status PreparedBatch::Require(std::string_view key, Index index) {
  QS_RETURN_IF_ERROR(ValidateOperation(key, std::nullopt));
  QS_RETURN_IF_ERROR(Count(key.size()));
  std::string& block = BlockFor(key.size());
  const size_t start = block.size();
  block.append(key);
  PutVarint(block, index);
  conditions_.push_back(SlotAt(block, start, key));
  return absl::OkStatus();
}

absl::Status PreparedBatch::RequireUnchanged(std::string_view prefix, Index since) {
  QS_RETURN_IF_ERROR(ValidatePrefix(prefix));
  QS_RETURN_IF_ERROR(ValidatePrefixConditions(prefix_conditions_.size() + 1));
  QS_RETURN_IF_ERROR(Count(PrefixCost(prefix)));
  prefix_conditions_.push_back({Keep(prefix), since});
  return absl::OkStatus();
}

absl::Status PreparedBatch::SetAuthor(std::string_view author) {
  QS_RETURN_IF_ERROR(ValidateNote("author", author));
  author_ = author;
  return absl::OkStatus();
}

absl::Status PreparedBatch::SetMessage(std::string_view message) {
  QS_RETURN_IF_ERROR(ValidateNote("message", message));
  message_ = message;
  return absl::OkStatus();
}

absl::Status PreparedBatch::Authorize(const Grant& grant) {
  QS_RETURN_IF_ERROR(SetAuthor(grant.name));
  if (grant.prefixes.empty()) return absl::OkStatus();
  for (const std::vector<Slot>* slots : {&mutations_, &conditions_}) {
    for (const Slot& slot : *slots) QS_RETURN_IF_ERROR(CheckAllowed(grant.prefixes, slot.key()));
  }
  for (const PrefixDelete& deletion : prefix_deletes_) {
    QS_RETURN_IF_ERROR(CheckAllowed(grant.prefixes, deletion.prefix));
  }
  for (const Condition& condition : prefix_conditions_) {
    QS_RETURN_IF_ERROR(CheckAllowed(grant.prefixes, condition.key));
  }
  return absl::OkStatus();
}

void PreparedBatch::ApplyPrefixDeletes() {
  std::ranges::sort(prefix_deletes_, {}, &PrefixDelete::prefix);
  std::vector<size_t> by_key(mutations_.size());
  std::iota(by_key.begin(), by_key.end(), 0);
  std::ranges::sort(by_key, {}, [this](size_t i) { return mutations_[i].key(); });

  // Walks keys and prefixes together in key order. `open` has the prefixes of the current place,
  // shortest first, each with the latest position among itself and the shorter ones.
  std::vector<PrefixDelete> open;
  const auto undone_before = [&open](std::string_view place) -> size_t {
    while (!open.empty() && !place.starts_with(open.back().prefix)) open.pop_back();
    return open.empty() ? 0 : open.back().mutations_before;
  };
  auto next = prefix_deletes_.begin();
  for (const size_t i : by_key) {
    const std::string_view key = mutations_[i].key();
    for (; next != prefix_deletes_.end() && next->prefix <= key; ++next) {
      open.push_back({next->prefix, std::max(undone_before(next->prefix), next->mutations_before)});
    }
    if (i < undone_before(key)) mutations_[i].data = nullptr;
  }
  std::erase_if(mutations_, [](const Slot& slot) { return slot.data == nullptr; });

  std::vector<PrefixDelete> outermost;
  for (const PrefixDelete& deletion : prefix_deletes_) {
    if (outermost.empty() || !deletion.prefix.starts_with(outermost.back().prefix)) {
      outermost.push_back({deletion.prefix, 0});
    }
  }
  prefix_deletes_ = std::move(outermost);
}

absl::StatusOr<PreparedBatch> PreparedBatch::WithPrefixesExpanded(const Engine& engine) const {
  PreparedBatch expanded(compression_);
  expanded.size_bytes_ = size_bytes_;
  uint64_t replaced_bytes = 0;
  for (const auto& [prefix, position] : prefix_deletes_) {
    Engine::Iterator it =
        engine.NewIterator(Column::kData, nullptr, /*bulk=*/true, PrefixEnd(std::string(prefix)));
    for (it.Seek(prefix); it.valid(); it.Next()) {
      if (std::ranges::binary_search(mutations_, it.key(), {}, &Slot::key)) continue;
      replaced_bytes += it.value().size();
      if (!expanded.Add(it.key(), std::nullopt).ok() || replaced_bytes > kMaxReplacedBytes) {
        return absl::InvalidArgumentError(fmt::format(
            "prefix {} holds more than one batch may delete, which is {} bytes of keys and {} of "
            "values; delete longer prefixes one at a time",
            Quote(prefix), kMaxBatchBytes, kMaxReplacedBytes));
      }
    }
    QS_RETURN_IF_ERROR(it.status());
  }
  std::vector<Slot>& all = expanded.mutations_;
  const auto own = all.insert(all.end(), mutations_.begin(), mutations_.end());
  std::inplace_merge(all.begin(), own, all.end(),
                     [](const Slot& a, const Slot& b) { return a.key() < b.key(); });
  expanded.conditions_ = conditions_;
  expanded.author_ = author_;
  expanded.message_ = message_;
  return expanded;
}

void PreparedBatch::Sort() {
  if (deletes_prefixes()) ApplyPrefixDeletes();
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

Mutation PreparedBatch::mutation(size_t i, Index index, int64_t unix_micros) const {
  const Slot& slot = mutations_[i];
  if (slot.rest().empty()) return {slot.key(), std::nullopt};
  Record record = *Record::Decode(slot.rest());  // Add encoded it.
  if (record.expires_micros != 0 && record.id.index == kExpiresFromCommit) {
    const int64_t now = std::clamp<int64_t>(unix_micros, 0, kLatestExpiryMicros - 1);
    record.expires_micros = now + std::min(record.expires_micros, kLatestExpiryMicros - now);
  }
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
