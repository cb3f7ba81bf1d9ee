// What a database held in the past, and whether two nodes agree.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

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
