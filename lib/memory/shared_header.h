// What a node publishes beside its key filter and hot table, at the start of the mapping that
// attached processes read. Only the node can write to it.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "lib/memory/filter_lookup.h"
#include "lib/memory/hot_layout.h"

namespace qs::internal {

// Numbers the layout of the mapping and of the read samples. A reader that does not know a node's
// number uses only the socket.
inline constexpr uint32_t kSharedLayout = 1;

// One place in one database's history.
struct HistoryPosition {
  uint64_t database = 0;
  uint64_t generation = 0;
  uint64_t generation_id = 0;
  uint64_t index = 0;
  uint64_t ready = 0;
};

struct SharedHeader {
  static constexpr int64_t kNeverFresh = INT64_MIN;

  // Each resync begins a new era, in which an index may stand for other data than it did before.
  // Read the era before choosing an index. What memory then says holds only if the era StillIs.
  uint64_t era() const { return switch_sequence.load(std::memory_order_acquire) & ~uint64_t{1}; }
  bool StillIs(uint64_t era) const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return switch_sequence.load(std::memory_order_relaxed) == era;
  }

  // Nonzero while the table holds every key, so that a key which it lacks is absent. That follows
  // only if the same number is returned before and after the lookup.
  uint64_t completeness() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    const uint64_t mark = complete_mark.load(std::memory_order_acquire);
    return mark == losses.load(std::memory_order_acquire) + 1 ? mark : 0;
  }

  // A node may die in the midst of a change. The fields are then mixed, but in an order that never
  // makes them claim more than the node had.
  HistoryPosition position() const {
    constexpr int kTries = 1000;
    HistoryPosition at;
    for (int tries = 0; tries < kTries; ++tries) {
      const uint64_t sequence = position_sequence;
      at = {database, generation, generation_id, index, ready};
      if (sequence % 2 == 0 && position_sequence == sequence) break;
    }
    return at;
  }

  // Every read loads these, and they seldom change.
  FilterState filter;
  std::atomic<uint64_t> switch_sequence = 0;  // Odd during a resync's switch.
  // A robust futex: the id of the thread that serves readers, which the kernel clears when it dies.
  std::atomic<uint32_t> owner = 0;

  // Constant.
  uint64_t table_offset = 0;
  hot::Geometry geometry;

  // Filter and table answer for this index, and no attached reader has been shown a later one.
  alignas(128) std::atomic<uint64_t> index = 0;
  std::atomic<uint32_t> announcements = 0;  // A futex for those who wait for an index.
  // Counts the commits and the removals of items, each before it changes anything.
  std::atomic<uint64_t> losses = 0;
  std::atomic<uint64_t> complete_mark = 0;  // One more than `losses` when the table had every key.

  // When the node last had every acknowledged write, in microseconds of CLOCK_BOOTTIME. A root
  // renews it too, so that the age grows if the root freezes or dies.
  alignas(128) std::atomic<int64_t> fresh_at = kNeverFresh;
  std::atomic<uint64_t> position_sequence = 0;  // Odd while the fields below change.
  std::atomic<uint64_t> database = 0;
  std::atomic<uint64_t> generation = 0;
  std::atomic<uint64_t> generation_id = 0;
  std::atomic<uint64_t> ready = 0;
};

// A second mapping, which readers write: a sample of the keys that they have found in memory. The
// node empties it several times a second, and uses it for nothing but eviction.
struct ReadSamples {
  // A full slot is left alone, so that busy readers mostly share these lines and seldom write them.
  void Note(uint64_t hash) {
    std::atomic<uint64_t>& slot = hashes[hash >> 8 & (hashes.size() - 1)];
    if (slot.load(std::memory_order_relaxed) == 0) slot.store(hash, std::memory_order_relaxed);
  }

  std::array<std::atomic<uint64_t>, 8192> hashes;
};

}  // namespace qs::internal
