// Lookups of several keys, arranged so that their cache misses overlap: each step is taken for a
// group of keys before the next. `keys[i]` must convert to std::string_view.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "lib/util/inline_hash.h"

namespace qs::internal {

// A larger group would push its first lines out of the cache again.
inline constexpr size_t kGroupKeys = 32;
using GroupHashes = std::array<uint64_t, kGroupKeys>;

template <typename Filter, typename Table, typename Keys>
[[gnu::flatten]] void HashGroup(const Filter& filter, const Table& table, const Keys& keys,
                                size_t first, size_t count, GroupHashes& hashes) {
  // Fetching a few buckets in vain costs less than waiting for the filter to name the right ones.
  constexpr size_t kFewKeys = 8;
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = InlineHash(keys[first + i]);
    filter.Prefetch(hashes[i]);
    if (count <= kFewKeys) table.PrefetchBucket(hashes[i]);
  }
}

// Calls `absent(i)` for each key that the filter excludes at index `at`. For each other it calls
// `expect(hash)` early, and later `find(i, hash)`, which may return false to end the whole lookup.
template <typename Filter, typename Table, typename Keys, typename Absent, typename Expect,
          typename Find>
bool LookUpEach(const Filter& filter, const Table& table, const Keys& keys, uint64_t at,
                const Absent& absent, const Expect& expect, const Find& find) {
  GroupHashes hashes;
  std::array<size_t, kGroupKeys> candidates;
  for (size_t first = 0; first < keys.size(); first += kGroupKeys) {
    const size_t size = std::min(kGroupKeys, keys.size() - first);
    HashGroup(filter, table, keys, first, size, hashes);
    size_t count = 0;
    for (size_t i = 0; i < size; ++i) {
      if (filter.Excludes(hashes[i], at)) {
        absent(first + i);
      } else {
        table.PrefetchBucket(hashes[i]);
        expect(hashes[i]);
        candidates[count++] = i;
      }
    }
    for (size_t n = 0; n < count; ++n) table.PrefetchItem(hashes[candidates[n]]);
    for (size_t n = 0; n < count; ++n) {
      if (!find(first + candidates[n], hashes[candidates[n]])) return false;
    }
  }
  return true;
}

// The position of the first key from `from` on that the filter does not exclude at index `at`, with
// its hash in `hash`; or the number of keys.
template <typename Filter, typename Table, typename Keys>
size_t FirstCandidate(const Filter& filter, const Table& table, const Keys& keys, size_t from,
                      uint64_t at, uint64_t& hash) {
  GroupHashes hashes;
  for (size_t first = from; first < keys.size(); first += kGroupKeys) {
    const size_t count = std::min(kGroupKeys, keys.size() - first);
    HashGroup(filter, table, keys, first, count, hashes);
    for (size_t i = 0; i < count; ++i) {
      hash = hashes[i];
      if (!filter.Excludes(hash, at)) return first + i;
    }
  }
  return keys.size();
}

}  // namespace qs::internal
