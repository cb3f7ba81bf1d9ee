// What is stored under a key: the identity of its value and, usually, the value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "qs/types.h"

namespace qs::internal {

// Names one version of a key's value.
struct ValueId {
  Index index = 0;
  uint32_t length = 0;
  uint32_t checksum = 0;
  Encoding encoding = Encoding::kRaw;

  static ValueId Of(const StoredEntry& entry) {
    return {entry.index, entry.length, entry.checksum, entry.encoding};
  }
  // Whether these are the stored bytes of that version.
  bool Matches(std::string_view bytes) const;

  bool operator==(const ValueId&) const = default;
};

// Views the bytes that it was decoded from.
struct Record {
  ValueId id;
  std::optional<std::string_view> bytes;  // None if only the key is held. Empty is a value.

  static absl::StatusOr<Record> Decode(std::string_view encoded);
  void AppendTo(std::string& out) const;
  std::string Encode() const;

  Record WithoutValue() const { return {id, std::nullopt}; }
  // A record without its value gives an entry that is marked `fetched` and has yet to be.
  // A value that is there is charged to the thread's ReadMeter, which may wait.
  StoredEntry ToEntry() const;
};

// Adds a key to a digest. The order of the keys does not matter.
uint64_t DigestTerm(std::string_view key, const ValueId& id);

}  // namespace qs::internal
