// The objects of an archive, and their names.
#include <optional>
#include <string>

#include "lib/ext/archive/format.h"
#include "lib/storage/log_entry.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "tests/fuzz/fuzzer.h"

namespace qs::internal {
namespace {

template <typename Object>
void CheckContents(std::string_view input) {
  const absl::StatusOr<Object> object = Object::Decode(input);
  if (!object.ok()) return Require(absl::IsDataLoss(object.status()), "damage is DataLoss");
  // A time before 1970 is never written, so only the second encoding must equal the first.
  const std::string encoded = object->Encode();
  Require(Object::Decode(encoded).value().Encode() == encoded, "an object survives encoding");
}

// The input is tried as a name, as what an object's checksum covers, and as each kind of contents.
void FuzzArchive(std::string_view input) {
  const std::optional<ObjectId> id = ObjectId::Parse(input);
  Require(!id || id->Name() == input, "an object has only one name");

  std::string object;
  PutFixed(object, Hash(input, Hash(kCurrent)));
  object += input;
  const absl::Status unsealed = Manifest::Unseal(object).status();
  Require(unsealed.ok() || absl::IsDataLoss(unsealed) || absl::IsFailedPrecondition(unsealed),
          "a bad object is damaged, or too new");
  Require(!CheckObject("another", object).ok(), "the checksum covers the name");

  CheckContents<Manifest>(input);
  CheckContents<SnapshotIndex>(input);
  Require(FormatOfEntries(input) <= kNewestFormat, "a segment has a known format");

  ByteReader reader(input);
  const std::string_view keys = reader.Bytes();
  const absl::StatusOr<std::string> records = JoinValues(keys, reader.Rest());
  if (!records.ok()) return;
  if (const absl::StatusOr<SplitRecords> split = SplitValues(*records); split.ok()) {
    Require(JoinValues(split->keys, split->values) == records, "records survive splitting");
  }
}

Seeds ArchiveSeeds() {
  const ObjectId id = {ObjectKind::kLog, 1, 7, 0xfeed, 100};
  Manifest manifest;
  manifest.lineage = {10, {{11, 1, 1}}};
  manifest.fresh_at = manifest.written_at = absl::FromUnixSeconds(1'800'000'000);
  manifest.previous = id;
  manifest.continues = true;
  manifest.log.assign(8, id);  // Enough for it to be compressed.

  std::string records;
  AppendMutation(records, {"a", Record{{7, 1, Checksum("1")}, "1"}});
  const SplitRecords split = SplitValues(records).value();
  std::string parts;
  PutBytes(parts, split.keys);
  return {id.Name(), manifest.Encode(), manifest.Seal().substr(sizeof(uint64_t)),
          SnapshotIndex{1, 2, 3, {{id, id}}}.Encode(), parts + split.values};
}

const Fuzzers kFuzzers = {{"archive", FuzzArchive, ArchiveSeeds}};

}  // namespace
}  // namespace qs::internal
