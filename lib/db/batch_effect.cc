#include "lib/db/batch_effect.h"

#include <string_view>
#include <utility>

#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"
#include "qs/types.h"

namespace qs::internal {
namespace {

// A batch of expired keys stops once it has deleted values of this size, so that it does not hold
// up other writes for long. KeyExpirer deletes the rest with its next batch.
constexpr uint64_t kExpiryBytes = uint64_t{32} << 20;

// If the clock is only a little behind the last write's time, as when roots on etcd take turns, the
// write gets that time. A clock that is far behind is believed, because otherwise one write that
// was dated in the future by mistake would pass its date on to all the writes after it.
int64_t TimeOfWrite(int64_t now_micros, int64_t previous_micros) {
  constexpr int64_t kMaxSkewMicros = 5'000'000;
  const bool skewed =
      now_micros < previous_micros && previous_micros - kMaxSkewMicros <= now_micros;
  return skewed ? previous_micros : now_micros;
}

std::string DescribeIndex(Index index) {
  return index == 0 ? "absent" : fmt::format("at index {}", index);
}

// Whether replacing one record with the other would change nothing.
bool SameValue(const Record& a, const Record& b) {
  if (a.expires_micros != 0 || b.expires_micros != 0) return false;
  if (!a.bytes || !b.bytes || a.id.length != b.id.length) return false;
  if (a.id.encoding == b.id.encoding && a.bytes == b.bytes) return true;
  if (a.id.encoding == Encoding::kRaw && b.id.encoding == Encoding::kRaw) return false;
  // Equal values may be stored differently, if the compression settings or zstd have changed.
  const absl::StatusOr<Entry> first = Decode(a.ToEntry());
  const absl::StatusOr<Entry> second = Decode(b.ToEntry());
  return first.ok() && second.ok() && first->value == second->value;
}

}  // namespace

BatchEffect::BatchEffect(Transaction& transaction, const PreparedBatch& batch, absl::Time now)
    : transaction_(transaction),
      batch_(batch),
      now_micros_(absl::ToUnixMicros(now)),
      index_(transaction.head().index + 1),
      keys_(transaction.head().keys),
      changes_(batch.mutations()) {}

absl::Status BatchEffect::CheckConditions() {
  std::string_view previous;
  Index actual = 0;
  for (size_t i = 0; i < batch_.conditions(); ++i) {
    const auto [key, required] = batch_.condition(i);
    if (std::exchange(previous, key) != key) {
      QS_ASSIGN_OR_RETURN(const std::optional<Record> record, transaction_.Current(key));
      QS_RETURN_IF_ERROR(CountRead(record));
      actual = record ? record->id.index : 0;
    }
    if (actual != required) {
      return absl::AbortedError(fmt::format("condition failed: key {} is {}, not {}", Quote(key),
                                            DescribeIndex(actual), DescribeIndex(required)));
    }
  }
  return absl::OkStatus();
}

absl::Status BatchEffect::FindChanges() {
  constexpr size_t kMaxHeaderBytes = 40;
  const std::optional<int64_t> expired_by = batch_.expired_by();
  for (size_t i = 0; i < batch_.mutations(); ++i) {
    const auto [key, record] = batch_.mutation(i, index_, now_micros_);
    QS_ASSIGN_OR_RETURN(const std::optional<Record> old, transaction_.Current(key));
    if (expired_by) {
      if (read_bytes_ > kExpiryBytes) break;
      if (!old || old->expires_micros == 0 || old->expires_micros > *expired_by) continue;
    }
    const bool conditioned = batch_.HasCondition(key);
    if (!conditioned) QS_RETURN_IF_ERROR(CountRead(old));
    // A put under a condition always gives its key a new index, even with the same value, so
    // that of two writers who require the same index only one succeeds.
    const bool same = old && record && !conditioned && SameValue(*old, *record);
    if (same || (!old && !record)) continue;
    if (old) transaction_.Retire(key, *old);
    changes_[i] = true;
    ++count_;
    keys_ = keys_ + (record ? 1 : 0) - (old ? 1 : 0);
    max_bytes_ += kMaxHeaderBytes + key.size() + (record ? record->bytes->size() : 0);
  }
  if (expired_by && count_ == 0) return absl::AbortedError("none of the keys has expired");
  return absl::OkStatus();
}

template <typename Visit>
void BatchEffect::ForEachChange(const Visit& visit) const {
  for (size_t i = 0; i < changes_.size(); ++i) {
    if (changes_[i]) visit(batch_.mutation(i, index_, now_micros_));
  }
}

absl::Status BatchEffect::Log(uint64_t epoch, std::string* entries) {
  const int64_t time = TimeOfWrite(now_micros_, transaction_.HeadMicros());
  LogEntry entry{0, index_, epoch, time, keys_, {}, batch_.author(), batch_.message()};
  std::string encoded = entry.EncodeHeader();
  encoded.reserve(encoded.size() + max_bytes_);
  ForEachChange([&](const Mutation& mutation) { AppendMutation(encoded, mutation); });
  entry.Seal(encoded, transaction_.head().hash);
  if (entries != nullptr) PutBytes(*entries, encoded);
  return transaction_.Log(entry, count_, encoded);
}

void BatchEffect::Apply() {
  ForEachChange([this](const Mutation& mutation) { transaction_.Apply(mutation); });
}

absl::Status BatchEffect::CountRead(const std::optional<Record>& record) {
  if (record) read_bytes_ += record->bytes.value_or("").size();
  if (read_bytes_ <= kMaxReplacedBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format(
      "the batch's keys hold more than {} bytes, the most that one batch may replace; split it",
      kMaxReplacedBytes));
}

}  // namespace qs::internal
