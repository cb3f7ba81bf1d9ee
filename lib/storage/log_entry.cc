#include "lib/storage/log_entry.h"

#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kHashBytes = sizeof(uint64_t);
// Stands where the first key's length would. No key is empty, so a reader of format 1 refuses it.
constexpr uint8_t kAttributionMark = 0;

// Takes the first mutation off `reader`.
absl::Status ReadMutation(ByteReader& reader, Mutation& mutation) {
  mutation = {reader.Bytes(), std::nullopt};
  const std::string_view record = reader.Bytes();
  if (!record.empty()) {
    QS_ASSIGN_OR_RETURN(mutation.record, Record::Decode(record));
  }
  return absl::OkStatus();
}

// Leaves `reader` at the entry's mutations.
absl::StatusOr<LogEntry> ReadHeader(ByteReader& reader) {
  LogEntry entry;
  entry.hash = reader.Fixed<uint64_t>();
  entry.index = reader.Varint();
  entry.epoch = reader.Fixed<uint64_t>();
  entry.unix_micros = static_cast<int64_t>(reader.Varint());
  entry.keys = reader.Varint();
  bool sound = entry.index != 0;
  if (!reader.empty() && ByteReader(reader).Fixed<uint8_t>() == kAttributionMark) {
    reader.Fixed<uint8_t>();
    entry.author = reader.Bytes();
    entry.message = reader.Bytes();
    sound &= entry.attributed() && entry.author.size() <= kMaxMessageBytes &&
             entry.message.size() <= kMaxMessageBytes;
  }
  if (!reader.ok() || !sound) return absl::DataLossError("damaged log entry");
  return entry;
}

}  // namespace

void AppendMutation(std::string& out, const Mutation& mutation) {
  PutBytes(out, mutation.key);
  if (!mutation.record) return PutBytes(out, "");
  // Measures the header by encoding it without the value, which is short enough not to allocate.
  const size_t header_bytes = mutation.record->WithoutValue().Encode().size();
  PutVarint(out, header_bytes + mutation.record->bytes.value_or("").size());
  mutation.record->AppendTo(out);
}

MutationList::Iterator& MutationList::Iterator::operator++() {
  ByteReader reader(rest_);
  // Decode has checked the bytes. At the end this reads an empty key, which marks the end.
  ReadMutation(reader, current_).IgnoreError();
  rest_ = reader.Rest();
  return *this;
}

absl::StatusOr<MutationList> MutationList::Decode(std::string_view encoded, Index index) {
  MutationList list;
  list.encoded_ = encoded;
  Mutation mutation;
  for (ByteReader reader(encoded); !reader.empty(); ++list.size_) {
    const std::string_view previous = mutation.key;
    QS_RETURN_IF_ERROR(ReadMutation(reader, mutation));
    if (!reader.ok() || mutation.key <= previous || mutation.key.size() > kMaxKeyBytes) {
      return absl::DataLossError("damaged list of keys");
    }
    if (index != 0 && mutation.record && mutation.record->id.index != index) {
      return absl::DataLossError("a log entry holds a record of another index");
    }
    if (mutation.record && mutation.record->expires_micros != 0) list.format_ = kNewestFormat;
  }
  return list;
}

absl::StatusOr<std::vector<Mutation>> DecodeMutations(std::string_view encoded) {
  QS_ASSIGN_OR_RETURN(const MutationList list, MutationList::Decode(encoded));
  std::vector<Mutation> mutations;
  mutations.reserve(list.size());
  for (const Mutation& mutation : list) mutations.push_back(mutation);
  return mutations;
}

absl::StatusOr<LogEntry> LogEntry::DecodeHeader(std::string_view encoded) {
  ByteReader reader(encoded);
  return ReadHeader(reader);
}

absl::StatusOr<LogEntry> LogEntry::Decode(std::string_view encoded) {
  ByteReader reader(encoded);
  QS_ASSIGN_OR_RETURN(LogEntry entry, ReadHeader(reader));
  QS_ASSIGN_OR_RETURN(entry.mutations, MutationList::Decode(reader.Rest(), entry.index));
  return entry;
}

std::string LogEntry::EncodeHeader() const {
  std::string out;
  PutFixed(out, hash);
  PutVarint(out, index);
  PutFixed(out, epoch);
  PutVarint(out, unix_micros);
  PutVarint(out, keys);
  if (attributed()) {
    PutFixed(out, kAttributionMark);
    PutBytes(out, author);
    PutBytes(out, message);
  }
  return out;
}

void LogEntry::Seal(std::string& encoded, uint64_t previous_hash) {
  QS_DCHECK(encoded.size() > kHashBytes);
  hash = Hash(std::string_view(encoded).substr(kHashBytes), previous_hash);
  std::string prefix;
  PutFixed(prefix, hash);
  prefix.copy(encoded.data(), kHashBytes);
}

std::string LogEntry::EncodeWithoutValues() const {
  std::string out = EncodeHeader();
  for (Mutation mutation : mutations) {
    if (mutation.record) mutation.record->bytes.reset();
    AppendMutation(out, mutation);
  }
  return out;
}

uint32_t FormatOfEntry(std::string_view encoded) {
  const absl::StatusOr<LogEntry> entry = LogEntry::Decode(encoded);
  return entry.ok() ? entry->format() : kNewestFormat;
}

uint32_t FormatOfEntries(std::string_view entries) {
  for (ByteReader reader(entries); !reader.empty();) {
    if (FormatOfEntry(reader.Bytes()) == kNewestFormat) return kNewestFormat;
  }
  return kFirstFormat;
}

bool Follows(std::string_view encoded, uint64_t previous_hash) {
  ByteReader reader(encoded);
  const auto hash = reader.Fixed<uint64_t>();
  return reader.ok() && hash == Hash(reader.Rest(), previous_hash);
}

}  // namespace qs::internal
