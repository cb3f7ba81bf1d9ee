// Remembers, in fixed memory, when and how often keys were read.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lib/memory/atomic_words.h"

namespace qs::internal {

// Time is counted in misses, not seconds, because only misses push values out. While there are
// none, reading a popular key changes nothing here, so readers do not contend for its cache line.
// Thread-safe; at worst a race loses the record of one read.
class RecencyTracker {
 public:
  static constexpr uint32_t kMaxHits = 4;

  struct Memory {
    int64_t age = 0;    // Misses between the last read and `now`; negative if it was later.
    uint32_t hits = 0;  // Reads after the first.
  };

  // Remembers about that many keys, forgetting the longest unread.
  static absl::StatusOr<std::unique_ptr<RecencyTracker>> Create(uint64_t keys);

  void Prefetch(uint64_t hash) const { __builtin_prefetch(Bucket(hash)); }
  void NoteRead(uint64_t hash);
  void NoteMiss() { now_.fetch_add(1, std::memory_order_relaxed); }

  uint64_t now() const { return now_.load(std::memory_order_relaxed); }
  std::optional<Memory> Recall(uint64_t hash, uint64_t now) const;

  // The `most` latest-read keys, for Load by a tracker of any size.
  std::string Save(uint64_t most) const;
  void Load(std::string_view saved);

 private:
  explicit RecencyTracker(AtomicWords slots);

  AtomicWords::Word* Bucket(uint64_t hash) const;
  // The key's slot, or else the one to give up for it.
  AtomicWords::Word& SlotFor(uint64_t hash) const;

  const AtomicWords slots_;
  alignas(128) std::atomic<uint64_t> now_ = 0;
};

}  // namespace qs::internal
