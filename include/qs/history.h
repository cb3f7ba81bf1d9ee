// What a database held in the past, and whether two nodes agree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "qs/types.h"

namespace qs {

struct Version {
  Index index = 0;
  std::optional<std::string> value;  // None if the write at `index` deleted the key.

  bool operator==(const Version&) const = default;
};

struct KeyHistory {
  std::vector<Version> versions;  // Newest first.
  Index horizon = 0;              // Versions that were replaced at or before it have expired.
};

// Selects the writes that meet every one of these.
struct WriteQuery {
  std::string prefix = {};  // It changed a key that starts with this.
  std::optional<std::string> author = {};
  // Both ranges include their ends.
  absl::Time since = absl::InfinitePast();
  absl::Time until = absl::InfiniteFuture();
  Index first = 0;
  Index last = UINT64_MAX;

  size_t limit = 100;    // The newest so many; 0 for all.
  size_t max_keys = 10;  // To name for each write.
};

struct WriteRecord {
  Index index = 0;
  absl::Time time;  // By the root's clock.
  std::string author;
  std::string message;
  // These three cover the keys under the query's prefix.
  uint64_t puts = 0;
  uint64_t deletes = 0;
  std::vector<std::string> keys;  // The first `max_keys`, in order.

  bool operator==(const WriteRecord&) const = default;
};

struct WriteList {
  std::vector<WriteRecord> writes;  // Newest first.
  Index first_index = 0;            // Of the oldest write that the node could still list.
  // The time of the write before that one, or the infinite future if the node does not know it.
  absl::Time starts_after = absl::InfiniteFuture();
};

// A key that differs between two indexes. A side is none where the key is absent.
struct Difference {
  std::string key;
  std::optional<Entry> before;
  std::optional<Entry> after;

  bool operator==(const Difference&) const = default;
};

// Sums every key with the index, length and checksum of its value, so it is the same on every
// role.
struct Digest {
  Index index = 0;
  uint64_t keys = 0;
  uint64_t hash = 0;

  bool operator==(const Digest&) const = default;
};

}  // namespace qs
