// What one shard of the hot table admits, keeps and evicts.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "lib/memory/hot_index.h"
#include "lib/memory/hot_reader.h"
#include "lib/memory/hot_ring.h"
#include "lib/memory/shared_header.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// One version of a value, in the forms that the caller has.
struct HotValue {
  static HotValue Stored(const ValueId& id, std::string_view bytes) {
    return id.encoding == Encoding::kRaw ? HotValue{id, bytes, {}} : HotValue{id, {}, bytes};
  }

  ValueId id;
  std::optional<std::string_view> decoded;
  std::string_view frame;  // Empty if there is none.
};

// Why a value is offered to the table, which decides what it may push out when the table is full.
enum class Demand : uint8_t {
  kNone,      // Nobody has asked for it. It takes only free room.
  kRead,      // It was just read from disk.
  kExpected,  // It is pinned, or was hot before a restart. It may replace what nobody reads.
};

enum class Offered : uint8_t { kHeld, kOutdated, kTooLarge, kNoRoom };

namespace hot {

// Items are appended to the ring. Room is made at its tail: an item that was replaced is dropped,
// and one that is current moves to the head. So nothing is lost while the current items fit.
//
// Once they do not, the tail is the hand of a CLOCK. An item moves only if it has heat, which reads
// give it. A key must then miss twice in a short time to get in, and only such a key cools others,
// so a pass over cold keys evicts nothing that is being read.
//
// Thread-safe. Commits are numbered from 1, and a `ticket` is the number of those that had ended
// when a read began.
class alignas(128) Shard {
 public:
  static Geometry Plan(size_t shards, size_t capacity);

  // `header` is that of the shared memory in which the mapping lies, or null.
  Shard(char* mapping, const Geometry& geometry, size_t number, size_t capacity,
        SharedHeader* header);

  bool CanHold(size_t key_and_value_bytes) const {
    return key_and_value_bytes + ItemHeader::kBytes + kItemAlignment <= max_item_bytes_;
  }
  // It has had to turn an item away, and is still nearly full.
  bool overfull() const { return overfull_.load(std::memory_order_relaxed); }
  size_t touched_bytes() const { return touched_bytes_.load(std::memory_order_relaxed); }
  size_t size() const;
  void set_limit(size_t bytes) { limit_.store(bytes, std::memory_order_relaxed); }

  Offered Offer(std::string_view key, uint64_t hash, const HotValue& value, uint64_t ticket,
                Demand demand);
  // Removes every key with this hash. Returns the heat that it had, if there was one.
  std::optional<uint8_t> Invalidate(uint64_t hash, uint64_t commit);
  // `heat` is what Invalidate returned. A key that was held stays so, whatever must go for it.
  void Update(std::string_view key, uint64_t hash, const HotValue& value,
              std::optional<uint8_t> heat);
  void Clear(uint64_t commit);
  // Leaves the memory as it is, and never writes to it again. `commit` must never end.
  void Abandon(uint64_t commit);

  // Does a little towards giving back what is wasted or above the limit. False if nothing is.
  bool Tidy();
  // Visits the keys with this heat in a run of buckets that starts at `first`. Returns where the
  // next run starts, or 0 after the last.
  size_t VisitKeys(uint8_t heat, size_t first, absl::FunctionRef<void(std::string_view)> visit);

 private:
  // What happens to a current item at the tail.
  enum class Sweep : uint8_t { kKeepAll, kKeepWarm, kCoolWarm, kKeepNone };
  struct Effort {
    Sweep sweep;   // If something must be evicted.
    size_t moves;  // After this many it gives up.
  };

  ItemHeader HeaderAt(size_t offset) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::string_view KeyAt(size_t offset) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  HashIndex::Cell Locate(std::string_view key, uint64_t hash) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  uint64_t& LastCommitOf(uint64_t hash) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Notes a miss, and returns whether the key has had another lately.
  bool MissedBefore(uint64_t hash);

  Offered OfferLocked(std::string_view key, uint64_t hash, const HotValue& value, uint64_t ticket,
                      Demand demand, bool missed_before) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AddForm(HashIndex::Cell cell, std::string_view key, uint64_t hash, HotValue value)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool AddUnasked(std::string_view key, uint64_t hash, const HotValue& value)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Returns the slot for the new item, or 0 if the ring has no place for it.
  uint64_t Append(std::string_view key, uint64_t hash, const HotValue& value)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool Add(std::string_view key, uint64_t hash, const HotValue& value, uint8_t heat)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Call it before the shard lets go of a current item.
  void NoteLoss();
  void Remove(HashIndex::Cell cell) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // What ring and index may take together.
  size_t usable_bytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Whether the current items and one more of `bytes` fit. If not, the shard is overfull.
  bool Fits(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool MakeRoom(size_t bytes, Effort effort) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Passes the item at the tail. Returns whether it moved to the head.
  bool AdvanceTail(Sweep sweep) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void NoteSize() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  SharedHeader* const header_;
  const size_t max_item_bytes_;
  const std::span<std::atomic<uint64_t>> missed_;  // Four fingerprints of keys in each.
  std::atomic<size_t> limit_;
  std::atomic<size_t> touched_bytes_ = 0;
  std::atomic<bool> overfull_ = false;
  // How far the tail must go to have passed the items that nobody asked for. Until then one miss is
  // enough to get in, or a table that was loaded with the wrong keys would be slow to learn.
  std::atomic<size_t> unasked_bytes_ = 0;

  mutable Mutex mu_;
  HashIndex index_ ABSL_GUARDED_BY(mu_);
  const std::unique_ptr<Ring> ring_ ABSL_PT_GUARDED_BY(mu_);
  size_t live_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  // The last commit that changed a key, by its hash, and the last that changed them all.
  const std::span<uint64_t> last_commits_;
  uint64_t cleared_by_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace hot
}  // namespace qs::internal
