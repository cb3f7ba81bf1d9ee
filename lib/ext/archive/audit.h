// Finds out, in a few requests, whether an archive's newest index can still be restored.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/ext/archive/format.h"
#include "lib/util/runtime.h"

namespace qs::internal {

struct Damage {
  absl::Status status;
  ObjectId snapshot;  // The newest when it was found.
  ObjectId object;

  // Whether a restore from the snapshot `start` would need the damaged object.
  bool Affects(const ObjectId& start) const {
    return start.nonce == snapshot.nonce || start.position() < object.position();
  }
};

// Listings show which objects are missing, of the wrong size or rewritten. Other damage shows only
// when an object is read, so each check also reads the next few. For one thread.
class Auditor {
 public:
  Auditor(Bucket& bucket, Runtime& runtime) : bucket_(bucket), next_scrubbed_(runtime.RandomId()) {}

  // Covers the manifest's snapshot and the log after it. An error means that it could not tell.
  absl::StatusOr<std::optional<Damage>> Check(const Manifest& manifest, const RetryPolicy& retry);

 private:
  absl::StatusOr<std::vector<ObjectId>> Needed(const Manifest& manifest, const RetryPolicy& retry);
  absl::Status CompareWithListings(const std::vector<ObjectId>& needed, const RetryPolicy& retry);
  absl::Status Scrub(const std::vector<ObjectId>& needed, const RetryPolicy& retry);
  absl::StatusOr<std::string> Read(const ObjectId& id, const RetryPolicy& retry);

  Bucket& bucket_;
  std::optional<ObjectId> unreadable_;

  // Cached for one snapshot and its log. Objects never change, so each index and page is read once.
  uint64_t snapshot_nonce_ = 0;
  std::vector<SnapshotIndex::Part> parts_;
  std::map<uint64_t, Manifest> pages_;       // By nonce.
  std::map<uint64_t, absl::Time> modified_;  // By nonce.

  uint64_t next_scrubbed_;  // Starts at random, so that restarts do not all read the same objects.
  int64_t scrub_credit_bytes_ = 0;
};

}  // namespace qs::internal
