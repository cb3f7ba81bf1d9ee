// The filter over all of a node's keys, and its replacement while readers use it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/memory/bloom.h"
#include "lib/memory/filter_lookup.h"
#include "lib/util/mutex.h"
#include "qs/types.h"

namespace qs::internal {

// Lookups, Allocate and the accessors are safe from any thread. The other calls must come between
// commits, one at a time.
class KeyFilter {
 public:
  // An empty filter, to be filled and installed. It is recycled when its last owner lets go.
  using Draft = std::shared_ptr<BloomFilter>;

  static constexpr Index kNow = UINT64_MAX;

  // It lies in `shared` memory, if that is not null.
  explicit KeyFilter(std::shared_ptr<SharedMemory> shared = nullptr);

  const FilterLookup<Bounds::kTrusted>& lookup() const { return lookup_; }
  bool Excludes(uint64_t hash, Index at = kNow) const { return lookup_.Excludes(hash, at); }

  absl::StatusOr<Draft> Allocate(uint64_t keys);
  absl::StatusOr<Draft> AllocateBits(uint64_t bits);

  // Enters keys that are about to be committed, into a rebuild in progress as well.
  void Add(std::span<const uint64_t> hashes);

  // Makes `draft`, which holds the `keys` keys of index `at`, the filter, and cancels any rebuild.
  // Null leaves none.
  void Install(Draft draft, uint64_t keys, Index at);
  // Whether Excludes consults the filter. A node that is not ready must not say "absent".
  void Serve(bool serve);

  // The caller adds the `keys` keys that exist now, at index `at`. Add supplies the later ones.
  void BeginRebuild(Draft draft, uint64_t keys, Index at);
  // Installs `draft` if it is `complete` and was not cancelled. Returns whether it did.
  bool EndRebuild(const Draft& draft, bool complete);

  // There is no filter, or it is too full or holds too many deleted keys. One that is
  // `being_written` may get fuller, since its successor would soon be outgrown too.
  bool NeedsRebuild(uint64_t live_keys, bool being_written) const;

  struct Contents {
    Draft filter;
    uint64_t keys = 0;   // Entered, deleted ones included.
    Index built_at = 0;  // It has every key that has existed at this index or since.
  };
  Contents contents() const;

 private:
  void InstallLocked(Contents contents) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<SharedMemory> shared_;
  alignas(128) FilterState private_state_;
  FilterState& state_;
  const FilterLookup<Bounds::kTrusted> lookup_{state_};

  alignas(128) Mutex spare_mu_;  // Taken inside mu_.
  std::vector<std::unique_ptr<BloomFilter>> spares_ ABSL_GUARDED_BY(spare_mu_);

  mutable Mutex mu_;
  Contents current_ ABSL_GUARDED_BY(mu_);
  Contents next_ ABSL_GUARDED_BY(mu_);
  bool serve_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
