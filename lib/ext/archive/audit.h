// Finds out, in a few requests, whether an archive's newest index can still be restored.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/ext/archive/format.h"
#include "lib/util/hash.h"
#include "lib/util/runtime.h"

namespace qs::internal {

struct Damage {
  absl::Status status;
  ObjectId snapshot;  // The newest when it was found.
  ObjectId object;

  // Whether a reader that starts from `start` would meet it.
  bool Affects(const ObjectId& start) const {
    return start.nonce == snapshot.nonce ||
           std::pair(start.generation, start.index) < std::pair(object.generation, object.index);
  }
};

// Listings show which objects are missing, of the wrong size or rewritten. Other damage shows only
// when an object is read, so each check also reads the next few. For one thread.
class Auditor {
 public:
  explicit Auditor(Bucket& bucket) : bucket_(bucket) {}

  // Covers the manifest's snapshot and the log after it. An error means that it could not tell.
  absl::StatusOr<std::optional<Damage>> Check(const Manifest& manifest, const RetryPolicy& retry);

 private:
  absl::StatusOr<std::vector<ObjectId>> Needed(const Manifest& manifest, const RetryPolicy& retry);
  absl::Status CompareWithListings(const std::vector<ObjectId>& needed, const RetryPolicy& retry);
  absl::Status Scrub(const std::vector<ObjectId>& needed, const RetryPolicy& retry);
  absl::StatusOr<std::string> Read(const ObjectId& id, const RetryPolicy& retry);

  Bucket& bucket_;
  std::optional<ObjectId> unreadable_;

  // What is known of one snapshot and its log. Objects never change, so none is read for it twice.
  uint64_t snapshot_nonce_ = 0;
  std::vector<SnapshotIndex::Part> parts_;
  std::map<uint64_t, Manifest> pages_;       // By nonce.
  std::map<uint64_t, absl::Time> modified_;  // By nonce.

  uint64_t next_scrubbed_ =
      Runtime::System().RandomId();  // So that restarts do not always read the same objects.
  int64_t scrub_credit_bytes_ = 0;
};

}  // namespace qs::internal
