// What a publisher knows of CURRENT, by which it notices that CURRENT has been deleted, damaged or
// put back, and decides whether it may replace it.
#pragma once

#include <optional>
#include <string>

#include "lib/ext/archive/format.h"
#include "lib/storage/database.h"

namespace qs::internal {

// For one thread.
class CurrentTracker {
 public:
  struct Basis {
    Manifest manifest = {};  // Empty if the archive must be begun anew.
    std::string etag = {};   // Of what the bucket has; empty if it has nothing.
    absl::Duration unchanged_for = absl::InfiniteDuration();
    absl::Status damage = {};  // Why `manifest` is not what the bucket has.
  };

  explicit CurrentTracker(Bucket& bucket) : bucket_(bucket) {}

  // The bucket's CURRENT, whole or not, or nothing if it has none.
  absl::StatusOr<std::optional<Bucket::Object>> Fetch(const RetryPolicy& retry);
  // What the next CURRENT must continue. Fails if CURRENT is lost and the other objects suggest
  // that `ours`, which must have been taken after the fetch, is not the archive's newest state.
  absl::StatusOr<Basis> BasisFor(const std::optional<Bucket::Object>& stored,
                                 const LogPosition& ours, Database& database,
                                 const RetryPolicy& retry);
  void NoteWritten(const Manifest& manifest) { newest_ = manifest; }
  const std::optional<Manifest>& newest() const { return newest_; }

 private:
  absl::Status CheckSuccession(const LogPosition& ours, Database& database,
                               const RetryPolicy& retry);

  Bucket& bucket_;
  // The newest CURRENT seen, even one that refused this node as its publisher. Otherwise a deposed
  // root could take the archive over once CURRENT was damaged.
  std::optional<Manifest> newest_;
};

}  // namespace qs::internal
