// What one batch does to the data as it stands: whether its conditions hold, which keys it really
// changes, and the log entry that records them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "lib/db/prepared_batch.h"
#include "lib/storage/record.h"
#include "lib/storage/transaction.h"

namespace qs::internal {

// Makes the batch the next entry of the transaction. Call the four steps in order, after
// Transaction::BeginEntry. Only the first two can refuse the batch. The transaction and the batch
// must outlive this.
class BatchEffect {
 public:
  BatchEffect(Transaction& transaction, const PreparedBatch& batch, absl::Time now);

  // Aborted if a condition on a key does not hold.
  absl::Status CheckConditions();
  // Finds the mutations that change something, and retires the records that they replace.
  absl::Status FindChanges();
  // Adds the log entry to the transaction, and also to `entries` unless that is null.
  absl::Status Log(uint64_t epoch, std::string* entries);
  // Adds the changed records to the transaction.
  void Apply();

  // How many keys change.
  size_t count() const { return count_; }

 private:
  // Fails once the batch's keys have been found to hold more than kMaxReplacedBytes.
  absl::Status CountRead(const std::optional<Record>& record);
  template <typename Visit>
  void ForEachChange(const Visit& visit) const;

  Transaction& transaction_;
  const PreparedBatch& batch_;
  const int64_t now_micros_;
  const Index index_;
  uint64_t keys_;              // In the database afterwards.
  std::vector<bool> changes_;  // Whether each mutation changes something.
  size_t count_ = 0;
  size_t max_bytes_ = 0;  // An upper bound on the encoded size of the changes.
  uint64_t read_bytes_ = 0;
};

}  // namespace qs::internal
