// What has gone wrong with one open RocksDB instance. Whoever meets a fault notes it here, and
// SelfRepair acts on it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "lib/storage/column.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// A compaction that could not write its output. Writes go on, but flushes may report its error for
// as long as the instance is open.
struct FailedCompaction {
  absl::Status cause;
  uint64_t input_bytes;
};

// Thread-safe. Only suspicions are ever cleared: a repaired database is a new instance.
class Health {
 public:
  // `remedy` is appended to every error about damaged data.
  explicit Health(std::string remedy) : remedy_(std::move(remedy)) {}

  // Takes the outcome of reading a column, and returns it for the reader. DataLoss marks the column
  // as damaged, and EIO as suspect.
  absl::Status Note(Column column, absl::Status status) {
    return status.ok() ? std::move(status) : NoteFailure(column, status);
  }
  // Records are missing without a trace, so even reads that succeed may be wrong.
  absl::Status NoteIncomplete(const absl::Status& cause);
  void StopWrites(const absl::Status& cause);
  void NoteFailedCompaction(FailedCompaction compaction);

  // After a fault RocksDB marks itself as awaiting recovery. Closing takes that mark back, but
  // hangs if it is made meanwhile. So it may be made only before BeginClosing, which returns
  // whether it has been allowed.
  bool TryAwaitRecovery();
  bool BeginClosing();

  // The first damage found in the column; OK if there is none.
  absl::Status damage(Column column) const;
  bool data_damaged() const { return data_damaged_; }
  bool incomplete() const { return incomplete_; }
  // Whether the disk has failed to read the column since the last call.
  bool TakeSuspicion(Column column) {
    return suspect_[static_cast<size_t>(column)].exchange(false);
  }
  // Why writes have stopped; OK if they have not.
  absl::Status writable() const;
  std::optional<FailedCompaction> last_failed_compaction() const;

 private:
  absl::Status NoteFailure(Column column, const absl::Status& status);

  const std::string remedy_;
  std::atomic<bool> data_damaged_ = false;
  std::atomic<bool> incomplete_ = false;
  std::array<std::atomic<bool>, kColumns> suspect_{};
  mutable Mutex mu_;
  std::array<absl::Status, kColumns> damage_ ABSL_GUARDED_BY(mu_);
  absl::Status writable_ ABSL_GUARDED_BY(mu_);
  std::optional<FailedCompaction> last_failed_compaction_ ABSL_GUARDED_BY(mu_);
  bool awaits_recovery_ ABSL_GUARDED_BY(mu_) = false;
  bool closing_ ABSL_GUARDED_BY(mu_) = false;
};

// Whether the disk itself failed, as it does on a bad sector.
bool IsDiskFault(const absl::Status& status);

// Adds `remedy` to a DataLoss that lacks it.
absl::Status WithRemedy(const absl::Status& status, const std::string& remedy);

}  // namespace qs::internal
