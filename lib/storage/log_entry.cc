#include "lib/storage/log_entry.h"

#include "lib/base/coding.h"
#include "lib/base/hash.h"
#include "lib/base/status.h"

namespace qs::internal {
namespace {

constexpr size_t kHashBytes = sizeof(uint64_t);

std::string Encode(const LogEntry& entry, bool with_values) {
  std::string out;
  PutFixed(out, entry.hash);
  PutVarint(out, entry.index);
  PutFixed(out, entry.epoch);
  PutVarint(out, entry.unix_micros);
  PutVarint(out, entry.keys);
  for (Mutation mutation : entry.mutations) {
    if (mutation.record && !with_values) mutation.record->bytes.reset();
    AppendMutation(out, mutation);
  }
  return out;
}

}  // namespace

void AppendMutation(std::string& out, const Mutation& mutation) {
  PutBytes(out, mutation.key);
  if (!mutation.record) return PutBytes(out, "");
  // The header is as long with the value as without, and short enough to need no allocation.
  const size_t header_bytes = mutation.record->WithoutValue().Encode().size();
  PutVarint(out, header_bytes + mutation.record->bytes.value_or("").size());
  mutation.record->AppendTo(out);
}

absl::StatusOr<std::vector<Mutation>> DecodeMutations(std::string_view encoded) {
  std::vector<Mutation> mutations;
  for (ByteReader reader(encoded); !reader.empty();) {
    Mutation mutation{reader.Bytes(), std::nullopt};
    const std::string_view record = reader.Bytes();
    const std::string_view previous = mutations.empty() ? "" : mutations.back().key;
    if (!reader.ok() || mutation.key <= previous || mutation.key.size() > kMaxKeyBytes) {
      return absl::DataLossError("damaged list of keys");
    }
    if (!record.empty()) {
      QS_ASSIGN_OR_RETURN(mutation.record, Record::Decode(record));
    }
    mutations.push_back(mutation);
  }
  return mutations;
}

absl::StatusOr<LogEntry> LogEntry::Decode(std::string_view encoded) {
  ByteReader reader(encoded);
  LogEntry entry;
  entry.hash = reader.Fixed<uint64_t>();
  entry.index = reader.Varint();
  entry.epoch = reader.Fixed<uint64_t>();
  entry.unix_micros = static_cast<int64_t>(reader.Varint());
  entry.keys = reader.Varint();
  if (!reader.ok() || entry.index == 0) return absl::DataLossError("damaged log entry");
  QS_ASSIGN_OR_RETURN(entry.mutations, DecodeMutations(reader.Rest()));
  for (const Mutation& mutation : entry.mutations) {
    if (mutation.record && mutation.record->id.index != entry.index) {
      return absl::DataLossError("a log entry holds a record of another index");
    }
  }
  return entry;
}

std::string LogEntry::Seal(uint64_t previous_hash) {
  std::string out = Encode(*this, /*with_values=*/true);
  hash = Hash(std::string_view(out).substr(kHashBytes), previous_hash);
  std::string prefix;
  PutFixed(prefix, hash);
  prefix.copy(out.data(), kHashBytes);
  return out;
}

std::string LogEntry::EncodeWithoutValues() const { return Encode(*this, /*with_values=*/false); }

bool Follows(std::string_view encoded, uint64_t previous_hash) {
  ByteReader reader(encoded);
  const auto hash = reader.Fixed<uint64_t>();
  return reader.ok() && hash == Hash(reader.Rest(), previous_hash);
}

}  // namespace qs::internal
