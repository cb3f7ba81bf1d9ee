#include "lib/storage/expiry_index.h"

#include "lib/util/status.h"

namespace qs::internal {

absl::Status ExpiryIndexWriter::Add(std::string_view key, const Record& record) {
  constexpr uint64_t kWriteBytes = uint64_t{1} << 20;
  if (record.expires_micros == 0) return absl::OkStatus();
  QS_RETURN_IF_ERROR(database_.RaiseFormat(kNewestFormat));
  if (!writes_) writes_.emplace(database_.engine());
  writes_->Put(Column::kMeta, Expiry{record.expires_micros, key}.Key(), "");
  return writes_->size_bytes() < kWriteBytes ? absl::OkStatus() : Flush();
}

absl::Status ExpiryIndexWriter::Flush() {
  if (writes_) QS_RETURN_IF_ERROR(database_.WriteUnsynced(*writes_));
  writes_.reset();
  return absl::OkStatus();
}

absl::Status BuildExpiryIndex(Database& database) {
  ExpiryIndexWriter index(database);
  Engine::Iterator it = database.engine().NewIterator(Column::kData, nullptr, /*bulk=*/true);
  for (it.Seek(""); it.valid(); it.Next()) {
    QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
    QS_RETURN_IF_ERROR(index.Add(it.key(), record));
  }
  QS_RETURN_IF_ERROR(it.status());
  return index.Flush();
}

}  // namespace qs::internal
