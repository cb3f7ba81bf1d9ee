#include "lib/storage/transaction.h"

#include <utility>

#include "lib/base/hash.h"
#include "lib/base/status.h"

namespace qs::internal {

Transaction::Transaction(Database& database, Advice advice)
    : database_(database),
      advice_(std::move(advice)),
      before_(database.head()),
      head_(before_),
      writes_(database.engine()) {}

absl::StatusOr<std::optional<Record>> Transaction::Current(std::string_view key) {
  const auto [it, first_use] = known_.try_emplace(key);
  std::optional<Record>& record = it->second;
  if (first_use && advice_.may_exist(Hash(key))) {
    QS_RETURN_IF_ERROR(database_.engine().Get(
        Column::kData, key, nullptr, [&](std::string_view encoded) -> absl::Status {
          QS_ASSIGN_OR_RETURN(record, Record::Decode(read_bytes_.emplace_back(encoded)));
          read_size_ += record->bytes.value_or("").size();
          return absl::OkStatus();
        }));
  }
  return record;
}

absl::Status Transaction::ApplyWithHistory(const Mutation& mutation) {
  QS_ASSIGN_OR_RETURN(const std::optional<Record> old, Current(mutation.key));
  if (old) writes_.Put(Column::kHistory, HistoryKey(mutation.key, head_.index), old->Encode());
  known_[mutation.key] = mutation.record;
  if (mutation.record) {
    scratch_.clear();
    mutation.record->AppendTo(scratch_);
    writes_.Put(Column::kData, mutation.key, scratch_);
  } else {
    writes_.Delete(Column::kData, mutation.key);
  }
  return absl::OkStatus();
}

void Transaction::ApplyOnProxy(const Mutation& mutation) {
  const auto& [key, record] = mutation;
  if (record) {
    writes_.Put(Column::kData, key, record->WithoutValue().Encode());
  } else {
    writes_.Delete(Column::kData, key);
  }
  const bool seen_here = !known_.try_emplace(key).second;
  if (record && advice_.keep_value(key, key.size() + record->bytes->size(),
                                   database_.value_bytes() + writes_.value_bytes())) {
    writes_.Put(Column::kValues, key, record->Encode());
  } else if (seen_here || advice_.may_exist(hashes_.back())) {
    writes_.Delete(Column::kValues, key);
  }
}

absl::Status Transaction::Append(const LogEntry& entry, std::string_view encoded) {
  head_.index = entry.index;
  head_.hash = entry.hash;
  head_.keys = entry.keys;
  for (const Mutation& mutation : entry.mutations) {
    if (mutation.record && !mutation.record->bytes) {
      return absl::DataLossError(fmt::format("log entry {} lacks a value", entry.index));
    }
    hashes_.push_back(Hash(mutation.key));
    if (database_.proxy()) {
      ApplyOnProxy(mutation);
    } else {
      QS_RETURN_IF_ERROR(ApplyWithHistory(mutation));
    }
  }
  if (database_.proxy()) encoded = scratch_ = entry.EncodeWithoutValues();
  writes_.Put(Column::kLog, LogKey(entry.index), encoded);
  head_.logged_bytes += encoded.size();
  return absl::OkStatus();
}

absl::Status Transaction::Commit(absl::Time now) {
  if (head_.index != before_.index) {
    const Mark mark{head_.index, before_.index, now, before_.logged_bytes};
    writes_.Put(Column::kMeta, Mark::Key(mark.index), mark.Encode());
  } else if (head_.ready == before_.ready) {
    return absl::OkStatus();
  }
  return database_.Write(writes_, head_);
}

}  // namespace qs::internal
