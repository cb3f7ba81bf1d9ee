#include "lib/storage/transaction.h"

#include <algorithm>
#include <utility>

#include "lib/util/check.h"
#include "lib/util/hash.h"
#include "lib/util/heap.h"
#include "lib/util/status.h"

namespace qs::internal {

Transaction::Transaction(Database& database, TransactionHooks hooks)
    : database_(database),
      hooks_(std::move(hooks)),
      before_(database.head()),
      head_(before_),
      writes_(database.engine()) {}

absl::StatusOr<std::optional<Record>> Transaction::Current(std::string_view key) {
  if (const auto it = known_.find(key); it != known_.end()) return it->second;
  std::optional<Record> record;
  if (!hooks_.may_exist(Hash(key))) return record;
  QS_RETURN_IF_ERROR(database_.engine().Get(
      Column::kData, key, nullptr, [&](std::string_view encoded) -> absl::Status {
        QS_ASSIGN_OR_RETURN(record, Record::Decode(current_.assign(encoded)));
        return absl::OkStatus();
      }));
  return record;
}

int64_t Transaction::HeadMicros() {
  if (!head_.unix_micros) head_.unix_micros = database_.EntryMicros(head_.index).value_or(0);
  return *head_.unix_micros;
}

void Transaction::BeginEntry() {
  writes_.SetSavePoint();
  replaced_before_entry_ = replaced_bytes_;
}

void Transaction::Put(Column column, std::string_view key, const Record& record) {
  scratch_.clear();
  record.AppendTo(scratch_);
  writes_.Put(column, key, scratch_);
}

void Transaction::Retire(std::string_view key, const Record& old) {
  Put(Column::kHistory, HistoryKey(key, head_.index + 1), old);
  replaced_bytes_ += key.size() + scratch_.size();
  if (old.expires_micros != 0) writes_.Delete(Column::kMeta, Expiry{old.expires_micros, key}.Key());
}

void Transaction::AbandonEntry() {
  writes_.RollBackToSavePoint();
  replaced_bytes_ = replaced_before_entry_;
}

absl::Status Transaction::Log(const LogEntry& entry, size_t mutations, std::string_view encoded) {
  // An entry of this size is worth a sync of its own.
  constexpr size_t kLargeMutations = 8192;
  constexpr size_t kLargeBytes = size_t{8} << 20;
  if (has_large_entry_) return absl::InternalError("an entry was added to a full commit");
  has_large_entry_ = mutations > kLargeMutations || encoded.size() > kLargeBytes;
  // Growing step by step would hold old and new copies at once. Unused room is never touched.
  writes_.Reserve(3 * encoded.size());
  if (has_large_entry_) hashes_.reserve(hashes_.size() + mutations);
  if (entry.attributed()) format_ = kNewestFormat;
  if (entry.unix_micros < HeadMicros()) writes_.Put(Column::kMeta, ClockStep::Key(entry.index), "");

  QS_DCHECK(entry.index == head_.index + 1);
  head_.index = entry.index;
  head_.hash = entry.hash;
  head_.keys = entry.keys;
  head_.unix_micros = entry.unix_micros;
  if (hooks_.on_entry) hooks_.on_entry(entry, encoded);
  std::string buffer;
  encoded = database_.layout().LogRecord(entry, encoded, buffer);
  writes_.Put(Column::kLog, LogKey(entry.index), encoded);
  head_.logged_bytes += encoded.size();
  return absl::OkStatus();
}

void Transaction::Apply(const Mutation& mutation) {
  hashes_.push_back(Hash(mutation.key));
  const uint64_t value_bytes = writes_.value_bytes();
  database_.layout().Apply(*this, mutation);
  const bool stored = !database_.layout().separated() || writes_.value_bytes() != value_bytes;
  if (mutation.record && hooks_.wants_value && hooks_.wants_value(hashes_.back(), stored)) {
    const std::string_view bytes = *mutation.record->bytes;
    new_values_.push_back({mutation.record->id, mutation.key.data(), bytes.data(),
                           static_cast<uint32_t>(hashes_.size() - 1),
                           static_cast<uint32_t>(mutation.key.size()),
                           static_cast<uint32_t>(bytes.size())});
  }
  if (mutation.record && mutation.record->expires_micros != 0) {
    format_ = kNewestFormat;
    earliest_expiry_ = std::min(earliest_expiry_, mutation.record->expires_micros);
  }
  if (has_large_entry_) return;
  known_[mutation.key] = mutation.record;
}

absl::Status Transaction::Append(const LogEntry& entry, std::string_view encoded) {
  for (const auto& [key, record] : entry.mutations) {
    if (record && !record->bytes) {
      return absl::DataLossError(fmt::format("log entry {} lacks a value", entry.index));
    }
  }
  QS_RETURN_IF_ERROR(database_.layout().Retire(*this, entry));
  QS_RETURN_IF_ERROR(Log(entry, entry.mutations.size(), encoded));
  for (const Mutation& mutation : entry.mutations) Apply(mutation);
  return absl::OkStatus();
}

absl::Status Transaction::Commit(absl::Time now) {
  if (head_.index != before_.index) {
    const CommitTime mark{head_.index, before_.index, now, before_.logged_bytes};
    writes_.Put(Column::kMeta, CommitTime::Key(mark.index), mark.Encode());
  } else if (head_.ready == before_.ready) {
    return absl::OkStatus();
  }
  QS_RETURN_IF_ERROR(database_.RaiseFormat(format_));
  database_.CountReplaced(replaced_bytes_);
  NoteTurnover(writes_.size_bytes());
  QS_RETURN_IF_ERROR(database_.Write(writes_, head_));
  database_.NoteNewExpiry(earliest_expiry_);
  return absl::OkStatus();
}

void Transaction::VisitNewValues(
    absl::FunctionRef<void(size_t, std::string_view, const Record&)> visit) const {
  absl::flat_hash_map<uint64_t, size_t> last_change;  // One entry changes a key only once.
  if (head_.index > before_.index + 1 && !new_values_.empty()) {
    last_change.reserve(hashes_.size());
    for (size_t i = 0; i < hashes_.size(); ++i) last_change[hashes_[i]] = i;
  }
  for (const auto& [id, key, stored, position, key_bytes, stored_bytes] : new_values_) {
    if (last_change.empty() || last_change[hashes_[position]] == position) {
      visit(position, {key, key_bytes}, {id, std::string_view(stored, stored_bytes)});
    }
  }
}

}  // namespace qs::internal
