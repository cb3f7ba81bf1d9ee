// The objects of an archive, as docs/formats.md lays them out.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <utility>
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lib/ext/archive/bucket.h"
#include "lib/storage/lineage.h"

namespace qs::internal {

inline constexpr const char* kCurrent = "CURRENT";
// An object is closed once it has this much, so that a cache usually gets it in one request.
inline constexpr size_t kObjectBytes = size_t{3} << 20;

enum class ObjectKind : uint8_t { kLog, kKeys, kValues, kSnapshot, kPage, kPin };

// Names an immutable object. The nonce keeps any two writes from sharing a name.
struct ObjectId {
  ObjectKind kind = ObjectKind::kLog;
  uint64_t generation = 0;
  Index index = 0;  // The newest that it holds.
  uint64_t nonce = 0;
  uint64_t size = 0;

  // Accepts only what Name gives.
  static std::optional<ObjectId> Parse(std::string_view name);
  std::string Name() const;
  // How the names of its kind and generation begin. They sort by index.
  std::string SeriesPrefix() const;
  // Orders objects by how far into the database's history they reach.
  auto position() const { return std::pair(generation, index); }
};

// The contents of CURRENT. A page is an earlier manifest, kept as an immutable object; pages form a
// linked list back through the log.
struct Manifest {
  uint64_t sequence = 0;  // Rises with each write.
  Lineage lineage;
  Index index = 0;
  uint64_t hash = 0;  // Of the entry at `index`.
  // By the publisher's wall clock: when `index` was last known to include every acknowledged write,
  // and when this manifest was written.
  absl::Time fresh_at = absl::InfinitePast();
  absl::Time written_at;

  ObjectId snapshot;  // The newest.
  absl::Time snapshot_at;
  uint64_t snapshot_bytes = 0;
  uint64_t log_cost = 0;  // The cost of reading every segment ever published, in bytes.
  uint64_t log_cost_at_snapshot = 0;

  Index after = 0;  // `log` has the entries beyond this one.
  std::vector<ObjectId> log;
  std::optional<ObjectId> previous;
  bool continues = false;  // Whether the previous page's log leads up to this one's.

  static absl::StatusOr<Manifest> Decode(std::string_view encoded);
  std::string Encode() const;

  // The whole of CURRENT.
  static absl::StatusOr<Manifest> Unseal(std::string_view object);
  std::string Seal() const;

  absl::Duration AgeWhenWritten() const {
    return std::max(written_at - fresh_at, absl::ZeroDuration());
  }
  // Each CURRENT that is written compares greater than those before it.
  auto order() const { return std::tuple(lineage.generation(), index, sequence); }
};

// The segments that hold the entries after `position`. NotFound if the log starts later.
absl::StatusOr<std::deque<ObjectId>> FindLog(
    Manifest page, Index position,
    absl::FunctionRef<absl::StatusOr<Manifest>(const ObjectId&)> read_page);

// What a snapshot object holds.
struct SnapshotIndex {
  struct Part {
    ObjectId keys;    // Records without their values.
    ObjectId values;  // Those values, in the same order.
  };

  uint64_t hash = 0;
  uint64_t keys = 0;
  uint64_t digest = 0;
  std::vector<Part> parts;

  static absl::StatusOr<SnapshotIndex> Decode(std::string_view encoded);
  std::string Encode() const;
};

// A snapshot stores keys and values in separate objects, so that a proxy can read only the keys.
struct SplitRecords {
  std::string keys;
  std::string values;
};
absl::StatusOr<SplitRecords> SplitValues(std::string_view records);
absl::StatusOr<std::string> JoinValues(std::string_view keys, std::string_view values);

// DataLoss unless `object` is intact and was written under this name.
absl::Status CheckObject(const std::string& name, std::string_view object);
// Checks it and returns its contents.
absl::StatusOr<std::string> UnsealObject(const std::string& name, std::string_view object);

// Whether reading an object failed because it is missing or damaged.
inline bool IsLost(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsDataLoss(status);
}

// `id` gets its nonce and size here.
absl::StatusOr<ObjectId> WriteObject(Bucket& bucket, ObjectId id, std::string_view contents,
                                     const RetryPolicy& retry,
                                     Runtime& runtime = Runtime::System());
absl::StatusOr<std::string> ReadObject(Bucket& bucket, const ObjectId& id,
                                       const RetryPolicy& retry);

// Lists every log segment and snapshot, whether or not CURRENT leads to it.
absl::StatusOr<std::vector<ObjectId>> ListSegmentsAndSnapshots(Bucket& bucket,
                                                               const RetryPolicy& retry);

}  // namespace qs::internal
