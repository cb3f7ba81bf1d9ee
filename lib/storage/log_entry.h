// One committed batch, as it is stored in the log and sent to followers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/storage/record.h"

namespace qs::internal {

struct Mutation {
  std::string_view key;
  std::optional<Record> record;  // None for a delete.
};

// Views the bytes that it was decoded from.
struct LogEntry {
  // Chained: it covers the rest of this entry, values included, and the hash of the one before.
  uint64_t hash = 0;
  Index index = 0;
  uint64_t epoch = 0;
  int64_t unix_micros = 0;          // By the root's clock; for people only.
  uint64_t keys = 0;                // In the database after this entry.
  std::vector<Mutation> mutations;  // In key order, one for each key.

  static absl::StatusOr<LogEntry> Decode(std::string_view encoded);

  // Sets `hash` and returns the encoded entry.
  std::string Seal(uint64_t previous_hash);
  // The form in a proxy's log. It keeps the hash, which can then no longer be checked.
  std::string EncodeWithoutValues() const;
};

// Whether a sealed entry is intact and is the successor of the entry with `previous_hash`.
bool Follows(std::string_view encoded, uint64_t previous_hash);

// Key-record pairs, in the encoding that log entries and snapshots share.
void AppendMutation(std::string& out, const Mutation& mutation);
absl::StatusOr<std::vector<Mutation>> DecodeMutations(std::string_view encoded);

}  // namespace qs::internal
