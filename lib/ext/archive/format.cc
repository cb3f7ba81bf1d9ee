#include "lib/ext/archive/format.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr auto kKindNames =
    std::to_array<std::string_view>({"log", "keys", "values", "snapshot", "page", "pin"});
constexpr size_t kChecksumBytes = sizeof(uint64_t);
constexpr size_t kHeaderBytes = kChecksumBytes + sizeof(uint8_t) + sizeof(uint32_t);
constexpr size_t kMaxObjectBytes = size_t{512} << 20;  // As for a chunk.
constexpr int kLevel = 3;

// Encodes all of an object but its checksum. That comes last, because it covers the object's name,
// and the name includes the size of these bytes.
std::string Pack(std::string_view contents, uint32_t format) {
  const std::optional<std::string> frame = Compress(contents, kLevel);
  std::string packed;
  PutFixed(packed, static_cast<uint8_t>(format));
  PutFixed(packed, static_cast<uint32_t>(frame ? contents.size() : 0));
  packed.append(frame ? *frame : contents);
  return packed;
}

// An older qs refuses an object by its number, where it would take the contents for damage.
uint32_t FormatOf(ObjectKind kind, std::string_view contents) {
  if (kind == ObjectKind::kLog) return FormatOfEntries(contents);
  if (kind != ObjectKind::kKeys) return kFirstFormat;
  return MutationList::Decode(contents).value_or(MutationList()).format();
}

std::string WithChecksum(std::string_view name, std::string_view packed) {
  std::string object;
  PutFixed(object, Hash(packed, Hash(name)));
  object.append(packed);
  return object;
}

void PutId(std::string& out, const ObjectId& id) {
  PutVarint(out, id.generation);
  PutVarint(out, id.index);
  PutFixed(out, id.nonce);
  PutVarint(out, id.size);
}

ObjectId ReadId(ByteReader& reader, ObjectKind kind) {
  return {kind, reader.Varint(), reader.Varint(), reader.Fixed<uint64_t>(), reader.Varint()};
}

void PutTime(std::string& out, absl::Time time) {
  PutVarint(out, std::max<int64_t>(absl::ToUnixMicros(time), 0));
}

absl::Time ReadTime(ByteReader& reader) {
  const auto micros = static_cast<int64_t>(reader.Varint());
  return micros == 0 ? absl::InfinitePast() : absl::FromUnixMicros(micros);
}

}  // namespace

std::optional<ObjectId> ObjectId::Parse(std::string_view name) {
  const std::vector<std::string> parts = absl::StrSplit(AbslView(name), '-');
  ObjectId id;
  if (parts.size() != 5 || !absl::SimpleAtoi(parts[1], &id.generation) ||
      !absl::SimpleAtoi(parts[2], &id.index) || !absl::SimpleHexAtoi(parts[3], &id.nonce) ||
      !absl::SimpleAtoi(parts[4], &id.size)) {
    return std::nullopt;
  }
  const auto* const kind = std::ranges::find(kKindNames, parts[0]);
  if (kind == kKindNames.end() || id.size > kMaxObjectBytes) return std::nullopt;
  id.kind = static_cast<ObjectKind>(kind - kKindNames.begin());
  return id.Name() == name ? std::optional(id) : std::nullopt;
}

std::string ObjectId::Name() const {
  return fmt::format("{}{:012}-{:016x}-{}", SeriesPrefix(), index, nonce, size);
}

std::string ObjectId::SeriesPrefix() const {
  return fmt::format("{}-{}-", kKindNames[static_cast<size_t>(kind)], generation);
}

absl::StatusOr<Manifest> Manifest::Decode(std::string_view encoded) {
  ByteReader reader(encoded);
  Manifest manifest;
  manifest.sequence = reader.Varint();
  QS_ASSIGN_OR_RETURN(manifest.lineage, Lineage::Decode(reader.Bytes()));
  manifest.index = reader.Varint();
  manifest.hash = reader.Fixed<uint64_t>();
  manifest.fresh_at = ReadTime(reader);
  manifest.written_at = ReadTime(reader);
  manifest.snapshot = ReadId(reader, ObjectKind::kSnapshot);
  manifest.snapshot_at = ReadTime(reader);
  manifest.snapshot_bytes = reader.Varint();
  manifest.log_cost = reader.Varint();
  manifest.log_cost_at_snapshot = reader.Varint();
  manifest.after = reader.Varint();
  if (reader.Varint() != 0) manifest.previous = ReadId(reader, ObjectKind::kPage);
  manifest.continues = reader.Varint() != 0;
  while (!reader.empty()) manifest.log.push_back(ReadId(reader, ObjectKind::kLog));
  if (!reader.ok() || (manifest.continues && !manifest.previous)) {
    return absl::DataLossError("damaged manifest");
  }
  return manifest;
}

std::string Manifest::Encode() const {
  std::string out;
  PutVarint(out, sequence);
  PutBytes(out, lineage.Encode());
  PutVarint(out, index);
  PutFixed(out, hash);
  PutTime(out, fresh_at);
  PutTime(out, written_at);
  PutId(out, snapshot);
  PutTime(out, snapshot_at);
  PutVarint(out, snapshot_bytes);
  PutVarint(out, log_cost);
  PutVarint(out, log_cost_at_snapshot);
  PutVarint(out, after);
  PutVarint(out, previous ? 1 : 0);
  if (previous) PutId(out, *previous);
  PutVarint(out, continues ? 1 : 0);
  for (const ObjectId& segment : log) PutId(out, segment);
  return out;
}

absl::StatusOr<Manifest> Manifest::Unseal(std::string_view object) {
  QS_ASSIGN_OR_RETURN(const std::string contents, UnsealObject(kCurrent, object));
  return Decode(contents);
}

std::string Manifest::Seal() const { return WithChecksum(kCurrent, Pack(Encode(), kFirstFormat)); }

absl::StatusOr<std::deque<ObjectId>> FindLog(
    Manifest page, Index position,
    absl::FunctionRef<absl::StatusOr<Manifest>(const ObjectId&)> read_page) {
  std::deque<ObjectId> ids;
  while (true) {
    for (auto id = page.log.rbegin(); id != page.log.rend() && id->index > position; ++id) {
      ids.push_front(*id);
    }
    if (page.after <= position) return ids;
    if (!page.continues) {
      return absl::NotFoundError(fmt::format("the archive's log starts at {}", page.after + 1));
    }
    QS_ASSIGN_OR_RETURN(page, read_page(*page.previous));
  }
}

absl::StatusOr<SnapshotIndex> SnapshotIndex::Decode(std::string_view encoded) {
  ByteReader reader(encoded);
  SnapshotIndex index{reader.Fixed<uint64_t>(), reader.Varint(), reader.Fixed<uint64_t>(), {}};
  while (!reader.empty()) {
    index.parts.push_back({ReadId(reader, ObjectKind::kKeys), ReadId(reader, ObjectKind::kValues)});
  }
  if (!reader.ok()) return absl::DataLossError("damaged list of a snapshot's parts");
  return index;
}

std::string SnapshotIndex::Encode() const {
  std::string out;
  PutFixed(out, hash);
  PutVarint(out, keys);
  PutFixed(out, digest);
  for (const Part& part : parts) {
    PutId(out, part.keys);
    PutId(out, part.values);
  }
  return out;
}

absl::StatusOr<SplitRecords> SplitValues(std::string_view records) {
  QS_ASSIGN_OR_RETURN(const std::vector<Mutation> mutations, DecodeMutations(records));
  SplitRecords split;
  for (const auto& [key, record] : mutations) {
    // A damaged value must not make the archive's newest snapshot one that nobody can load.
    if (!record || !record->bytes || !record->id.Matches(*record->bytes)) {
      return absl::DataLossError(fmt::format("the record of {} is damaged", Quote(key)));
    }
    AppendMutation(split.keys, {key, record->WithoutValue()});
    PutBytes(split.values, *record->bytes);
  }
  return split;
}

absl::StatusOr<std::string> JoinValues(std::string_view keys, std::string_view values) {
  QS_ASSIGN_OR_RETURN(std::vector<Mutation> mutations, DecodeMutations(keys));
  std::string records;
  ByteReader reader(values);
  for (Mutation& mutation : mutations) {
    if (mutation.record) mutation.record->bytes = reader.Bytes();
    AppendMutation(records, mutation);
  }
  if (!reader.finished()) return absl::DataLossError("a snapshot's keys and values do not match");
  return records;
}

absl::Status CheckObject(const std::string& name, std::string_view object) {
  ByteReader reader(object);
  const auto checksum = reader.Fixed<uint64_t>();
  if (object.size() >= kHeaderBytes && checksum == Hash(reader.Rest(), Hash(name))) {
    return absl::OkStatus();
  }
  return absl::DataLossError(fmt::format("the object {} is damaged: wrong checksum", name));
}

absl::StatusOr<std::string> UnsealObject(const std::string& name, std::string_view object) {
  QS_RETURN_IF_ERROR(CheckObject(name, object));
  ByteReader reader(object.substr(kChecksumBytes));
  const auto version = reader.Fixed<uint8_t>();
  const auto length = reader.Fixed<uint32_t>();
  if (version < kFirstFormat || version > kNewestFormat || length > kMaxObjectBytes) {
    return absl::FailedPreconditionError(
        fmt::format("the object {} has a format that this qs cannot read; upgrade qs", name));
  }
  if (length == 0) return std::string(reader.Rest());
  return Decompress(reader.Rest(), length);
}

absl::StatusOr<ObjectId> WriteObject(Bucket& bucket, ObjectId id, std::string_view contents,
                                     const RetryPolicy& retry, Runtime& runtime) {
  const std::string packed = Pack(contents, FormatOf(id.kind, contents));
  id.nonce = runtime.RandomId();
  id.size = kChecksumBytes + packed.size();
  const std::string name = id.Name();
  QS_RETURN_IF_ERROR(bucket.Put(name, WithChecksum(name, packed), std::nullopt, retry));
  return id;
}

absl::StatusOr<std::string> ReadObject(Bucket& bucket, const ObjectId& id,
                                       const RetryPolicy& retry) {
  const std::string name = id.Name();
  const auto read = [&]() -> absl::StatusOr<std::string> {
    const absl::StatusOr<Bucket::Object> object = bucket.Get(name, {{0, id.size}}, retry);
    QS_RETURN_IF_ERROR(Annotate(object.status(), "the object " + name));
    return UnsealObject(name, object->bytes);
  };
  absl::StatusOr<std::string> contents = read();
  // Reads it again, since the damage may have happened in transit.
  if (absl::IsDataLoss(contents.status())) return read();
  return contents;
}

absl::StatusOr<std::vector<ObjectId>> ListSegmentsAndSnapshots(Bucket& bucket,
                                                               const RetryPolicy& retry) {
  std::vector<ObjectId> ids;
  for (const char* prefix : {"log-", "snapshot-"}) {
    QS_ASSIGN_OR_RETURN(const auto listed, bucket.List({prefix}, retry));
    for (const Bucket::Listed& object : listed) {
      if (const std::optional<ObjectId> id = ObjectId::Parse(object.name)) ids.push_back(*id);
    }
  }
  return ids;
}

}  // namespace qs::internal
