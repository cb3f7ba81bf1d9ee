#include "lib/storage/health.h"

#include <system_error>

#include "lib/util/status.h"

namespace qs::internal {

// RocksDB keeps only the text of an errno.
bool IsDiskFault(const absl::Status& status) {
  return Message(status).ends_with(std::make_error_code(std::errc::io_error).message());
}

absl::Status WithRemedy(const absl::Status& status, const std::string& remedy) {
  if (!absl::IsDataLoss(status) || Message(status).ends_with(remedy)) return status;
  return absl::DataLossError(fmt::format("{}; {}", Message(status), remedy));
}

absl::Status Health::NoteFailure(Column column, const absl::Status& status) {
  const auto slot = static_cast<size_t>(column);
  if (!absl::IsDataLoss(status)) {
    if (IsDiskFault(status)) suspect_[slot] = true;
    return status;
  }
  absl::Status damage = column == Column::kData ? WithRemedy(status, remedy_) : status;
  MutexLock lock(mu_);
  damage_[slot].Update(damage);
  if (column == Column::kData) data_damaged_ = true;
  return damage;
}

absl::Status Health::NoteIncomplete(const absl::Status& cause) {
  absl::Status damage = Note(Column::kData, cause);
  StopWrites(damage);
  incomplete_ = true;
  return damage;
}

void Health::StopWrites(const absl::Status& cause) {
  MutexLock lock(mu_);
  writable_.Update(cause);
}

void Health::NoteFailedCompaction(FailedCompaction compaction) {
  MutexLock lock(mu_);
  last_failed_compaction_ = std::move(compaction);
}

bool Health::TryAwaitRecovery() {
  MutexLock lock(mu_);
  awaits_recovery_ |= !closing_;
  return !closing_;
}

bool Health::BeginClosing() {
  MutexLock lock(mu_);
  closing_ = true;
  return awaits_recovery_;
}

absl::Status Health::damage(Column column) const {
  MutexLock lock(mu_);
  return damage_[static_cast<size_t>(column)];
}

absl::Status Health::writable() const {
  MutexLock lock(mu_);
  return writable_;
}

std::optional<FailedCompaction> Health::last_failed_compaction() const {
  MutexLock lock(mu_);
  return last_failed_compaction_;
}

}  // namespace qs::internal
