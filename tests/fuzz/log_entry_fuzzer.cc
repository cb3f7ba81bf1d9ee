// The input is one entry of the log.
#include "lib/storage/log_entry.h"
#include "tests/fuzz/fuzzer.h"

namespace qs::internal {
namespace {

std::string Seal(LogEntry& entry) {
  std::string encoded = entry.EncodeHeader();
  for (const Mutation& mutation : entry.mutations) AppendMutation(encoded, mutation);
  entry.Seal(encoded, /*previous_hash=*/1);
  return encoded;
}

}  // namespace

void Fuzz(std::string_view input) {
  absl::StatusOr<LogEntry> entry = LogEntry::Decode(input);
  if (!entry.ok()) return Require(absl::IsDataLoss(entry.status()), "damage is DataLoss");
  std::string_view previous;
  for (const auto& [key, record] : entry->mutations) {
    Require(key > previous && key.size() <= kMaxKeyBytes, "keys ascend and are within limits");
    Require(!record || record->id.index == entry->index, "records have the entry's index");
    previous = key;
  }

  std::string sealed = Seal(*entry);
  Require(Follows(sealed, 1) && !Follows(sealed, 2), "an entry follows only its predecessor");
  absl::StatusOr<LogEntry> again = LogEntry::Decode(sealed);
  Require(
      again.ok() && again->mutations.size() == entry->mutations.size() && Seal(*again) == sealed,
      "an entry survives encoding");
  sealed[entry->hash % sealed.size()] ^= 1;
  Require(!Follows(sealed, 1), "the hash covers every byte");

  const std::string without_values = entry->EncodeWithoutValues();
  again = LogEntry::Decode(without_values);
  Require(again.ok() && again->mutations.size() == entry->mutations.size(),
          "a proxy's form keeps every key");
  Require(again->author == entry->author && again->message == entry->message &&
              FormatOfEntry(without_values) == entry->format(),
          "a proxy's form keeps the attribution and the format");
}

}  // namespace qs::internal
