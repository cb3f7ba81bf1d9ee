// What a node keeps in its directory.
#include <rocksdb/env.h>
#include <rocksdb/file_system.h>

#include <algorithm>
#include <memory>
#include <string>

#include "lib/storage/directory.h"
#include "lib/storage/lineage.h"
#include "lib/storage/log_entry.h"
#include "lib/storage/marker.h"
#include "lib/storage/meta.h"
#include "lib/storage/record.h"
#include "lib/storage/sync_record.h"
#include "lib/storage/table_properties.h"
#include "lib/util/coding.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "tests/fuzz/fuzzer.h"

namespace qs::internal {
namespace {

void FuzzRecord(std::string_view input) {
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

Seeds RecordSeeds() {
  const std::string frame = *Compress(std::string(500, 'a'), /*level=*/3);
  const Record plain = {{7, 1, Checksum("1")}, "1"};
  return {plain.Encode(), plain.WithoutValue().Encode(),
          Record{{7, 0, Checksum("")}, "", /*expires_micros=*/1'900'000'000'000'000}.Encode(),
          Record{{7, 500, Checksum(frame), Encoding::kZstd}, frame}.Encode()};
}

std::string Seal(LogEntry& entry) {
  std::string encoded = entry.EncodeHeader();
  for (const Mutation& mutation : entry.mutations) AppendMutation(encoded, mutation);
  entry.Seal(encoded, /*previous_hash=*/1);
  return encoded;
}

void FuzzLogEntry(std::string_view input) {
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

Seeds LogEntrySeeds() {
  Seeds seeds;
  for (const std::string& record : RecordSeeds()) {
    std::string mutations;
    AppendMutation(mutations, {"a", *Record::Decode(record)});
    AppendMutation(mutations, {"gone", std::nullopt});
    LogEntry entry = {0, 7, 2, 1'800'000'000'000'000, 3, *MutationList::Decode(mutations)};
    seeds.push_back(Seal(entry));
    entry.author = "ci";
    entry.message = "why";
    seeds.push_back(Seal(entry));
  }
  return seeds;
}

void FuzzMarker(std::string_view input) {
  Require(Directory::DataNumberOf(input) == 0 || input.starts_with("data."),
          "only a data directory has a number");
  const absl::StatusOr<Marker> marker = Marker::Decode(input);
  if (!marker.ok()) {
    return Require(absl::IsDataLoss(marker.status()) || absl::IsFailedPrecondition(marker.status()),
                   "a bad marker is damaged, or too new");
  }
  const std::string encoded = marker->Encode();
  Require(encoded.starts_with(input), "only what qs writes is taken, with or without its check");
  Require(Marker::Decode(encoded).value().Encode() == encoded, "a marker survives encoding");
}

Seeds MarkerSeeds() {
  return {Marker{Role::kProxy, 1}.Encode(), Marker{Role::kRoot, 2, 3, 4, kNewestFormat}.Encode(),
          "format 1\nrole replica\ndata 1\n", "format 2\nrole root\ndata 1\netcd 5\ndeposed 2\n",
          "data.12"};
}

// The input is tried as the whole file, and as what its checksum covers.
void FuzzSyncRecord(std::string_view input) {
  std::string sealed;
  PutFixed(sealed, Hash(input));
  PutBytes(sealed, input);
  for (const std::string& contents : {std::string(input), sealed}) {
    const std::unique_ptr<rocksdb::Env> env(rocksdb::NewMemEnv(rocksdb::Env::Default()));
    for (const std::string dir : {"/in", "/out"}) {
      Require(rocksdb::WriteStringToFile(env.get(), "MANIFEST-000005\n", dir + "/CURRENT").ok(),
              "CURRENT can be written");
    }
    Require(rocksdb::WriteStringToFile(env.get(), contents, "/in/SYNCED").ok(),
            "the record can be written");
    const SyncedState state = SyncedState::Load(*env, "/in").value();
    state.Check(*env, "/in").IgnoreError();

    SyncRecord::Open(*env, "/out", state).value().reset();
    const SyncedState again = SyncedState::Load(*env, "/out").value();
    const auto same = [](const auto& a, const auto& b) {
      return a.first == b.first && a.second.bytes == b.second.bytes &&
             a.second.hash == b.second.hash;
    };
    Require(again.reached_position == state.reached_position &&
                std::ranges::equal(again.files, state.files, same),
            "the record survives encoding");
  }
}

Seeds SyncRecordSeeds() {
  std::string body = std::string(8, 'd') + Varints({1, 20}) + std::string(8, 'e');
  for (const char* name : {"CURRENT", "MANIFEST-000005"}) {
    PutBytes(body, name);
    PutVarint(body, 8);
    PutFixed(body, Hash("MANIFEST"));
  }
  return {body};
}

template <typename Decode>
void CheckMetaRecord(std::string_view input, const Decode& decode) {
  const auto record = decode(input);
  if (!record.ok()) return Require(absl::IsDataLoss(record.status()), "damage is DataLoss");
  const std::string encoded = record->Encode();
  Require(decode(encoded).value().Encode() == encoded, "a meta record survives encoding");
}

// The input is tried as each record of the meta column, and as each kind of key.
void FuzzMeta(std::string_view input) {
  CheckMetaRecord(input, Head::Decode);
  CheckMetaRecord(input, Watermarks::Decode);
  CheckMetaRecord(input, LogStart::Decode);
  CheckMetaRecord(input, SavedFreshness::Decode);
  CheckMetaRecord(input, [&](std::string_view value) { return CommitTime::Decode(input, value); });

  const Expiry expiry = Expiry::OfKey(input);
  Require(input.size() < 9 || expiry.Key().substr(1) == input.substr(1),
          "an entry of the expiry index survives encoding");
  const Index index = TrailingIndex(input);
  const std::string version = HistoryKey(KeyOfVersion(input), index);
  Require(IsVersionOf(version, KeyOfVersion(input)) && TrailingIndex(version) == index,
          "a key of the history survives encoding");
}

Seeds MetaSeeds() {
  return {Head{7, UINT64_MAX, 3, 900, true}.Encode(), Watermarks{5, 3}.Encode(),
          CommitTime{7, 6, absl::FromUnixSeconds(1'800'000'000), 900}.Encode(),
          Expiry{1'900'000'000'000'000, "lease"}.Key(), HistoryKey("a", 7)};
}

// The input is two indexes and the epochs of two nodes.
void FuzzLineage(std::string_view input) {
  ByteReader reader(input);
  const Index our_index = reader.Varint();
  const Index their_index = reader.Varint();
  const absl::StatusOr<Lineage> ours = Lineage::Decode(reader.Bytes());
  const absl::StatusOr<Lineage> theirs = Lineage::Decode(reader.Rest());
  if (!ours.ok() || !theirs.ok()) return;
  Require(Lineage::Decode(ours->Encode()).value() == *ours, "a lineage survives encoding");
  Require(ours->CommonIndex(*theirs, our_index) == theirs->CommonIndex(*ours, our_index),
          "both sides agree on where they part");
  const Cursor cursor = ours->CursorAt(our_index);
  Require(cursor.epoch == 0 || ours->Contains(cursor), "a history contains its own cursors");

  const absl::StatusOr<SyncAction> action =
      CompareHistories({*ours, our_index}, {*theirs, their_index}, /*parent_is_root=*/true);
  if (!action.ok() || *action == SyncAction::kResync) return;
  Require(ours->database == theirs->database && ours->generation() <= theirs->generation() &&
              ours->EpochAt(our_index) == theirs->EpochAt(our_index),
          "a node follows a root only if that has its history");
}

Seeds LineageSeeds() {
  Seeds seeds;
  for (const Epoch& next : {Epoch{12, 5, 1}, Epoch{13, 5, 2}, Epoch{14, 3, 2}}) {
    std::string& seed = seeds.emplace_back(Varints({4, 6}));
    PutBytes(seed, Lineage{10, {{11, 1, 1}}}.Encode());
    seed += Lineage{10, {{11, 1, 1}, next}}.Encode();
  }
  return seeds;
}

void FuzzTableProperties(std::string_view input) {
  const std::unique_ptr<rocksdb::Env> env(rocksdb::NewMemEnv(rocksdb::Env::Default()));
  const std::string path = "/table.sst";
  Require(rocksdb::WriteStringToFile(env.get(), input, path).ok(), "the input can be saved");
  std::unique_ptr<rocksdb::FSRandomAccessFile> table;
  const rocksdb::IOStatus status =
      WithVerifiedProperties(env->GetFileSystem())->NewRandomAccessFile(path, {}, &table, nullptr);
  Require(status.ok() || status.IsCorruption(), "damage is not taken for a fault of the disk");
}

// The end of a table: its properties, the index that names them, and the footer.
Seeds TablePropertiesSeeds() {
  const std::string trailer(5, '\0');
  const std::string properties = "properties";
  const std::string names = "rocksdb.properties" + Varints({0, properties.size()});
  std::string footer = "\x04" + Varints({properties.size() + trailer.size(), names.size()});
  footer.resize(41);
  footer.append("\x05\0\0\0\xf7\xcf\xf4\x85\xb7\x41\xe2\x88", 12);
  return {properties + trailer + names + trailer + footer};
}

const Fuzzers kFuzzers = {
    {"record", FuzzRecord, RecordSeeds},
    {"log_entry", FuzzLogEntry, LogEntrySeeds},
    {"marker", FuzzMarker, MarkerSeeds},
    {"sync_record", FuzzSyncRecord, SyncRecordSeeds},
    {"meta", FuzzMeta, MetaSeeds},
    {"lineage", FuzzLineage, LineageSeeds},
    {"table_properties", FuzzTableProperties, TablePropertiesSeeds},
};

}  // namespace
}  // namespace qs::internal
