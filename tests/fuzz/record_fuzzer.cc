// The input is one stored record.
#include "lib/storage/record.h"
#include "tests/fuzz/fuzzer.h"

namespace qs::internal {

void Fuzz(std::string_view input) {
  const absl::StatusOr<Record> record = Record::Decode(input);
  if (!record.ok()) return Require(absl::IsDataLoss(record.status()), "damage is DataLoss");
  Require(record->id.index > 0 && record->id.length <= kMaxValueBytes, "a record is within limits");

  const std::string encoded = record->Encode();
  const absl::StatusOr<Record> again = Record::Decode(encoded);
  Require(again.ok() && again->id == record->id && again->bytes == record->bytes &&
              again->expires_micros == record->expires_micros,
          "a record survives encoding");

  if (!record->bytes) return;
  const absl::StatusOr<Entry> entry = Decode(record->ToEntry());
  Require(entry.ok() ? entry->value.size() == record->id.length : absl::IsDataLoss(entry.status()),
          "a value decodes to its recorded length, or is DataLoss");
}

}  // namespace qs::internal
