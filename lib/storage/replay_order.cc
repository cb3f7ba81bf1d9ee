#include "lib/storage/replay_order.h"

#include <rocksdb/write_batch.h>

#include "lib/util/coding.h"

namespace qs::internal {

rocksdb::WalFilter::WalProcessingOption ReplayOrder::LogRecordFound(
    unsigned long long /*log_number*/, const std::string& /*log_name*/,
    const rocksdb::WriteBatch& batch, rocksdb::WriteBatch* /*new_batch*/, bool* /*changed*/) {
  // A batch starts with the sequence number of its first operation, in little-endian order.
  const uint64_t sequence = __builtin_bswap64(ByteReader(batch.Data()).Fixed<uint64_t>());
  if (sequence < next_sequence_) {
    return strict_ ? WalProcessingOption::kCorruptedRecord
                   : WalProcessingOption::kIgnoreCurrentRecord;
  }
  next_sequence_ = sequence + batch.Count();
  return WalProcessingOption::kContinueProcessing;
}

}  // namespace qs::internal
