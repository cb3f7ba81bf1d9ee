// What is stored under a key: the identity of its value and, usually, the value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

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
  int64_t expires_micros = 0;             // When the root deletes the key, since 1970. 0 for never.

  static absl::StatusOr<Record> Decode(std::string_view encoded);
  void AppendTo(std::string& out) const;
  std::string Encode() const;

  Record WithoutValue() const { return {id, std::nullopt, expires_micros}; }
  // Copies the value, which must be there, and charges it to the thread's ReadMeter. That may wait.
  StoredEntry ToEntry() const;
};

// What a node has for a key: nothing, its value, or a reference to a value that must be fetched.
class Lookup {
 public:
  Lookup() = default;
  explicit Lookup(StoredEntry value) : found_(std::move(value)) {}
  explicit Lookup(const ValueId& reference) : found_(reference) {}
  static Lookup Of(const Record& record);

  bool absent() const { return std::holds_alternative<std::monostate>(found_); }
  // Each is null unless that is what was found.
  StoredEntry* value() { return std::get_if<StoredEntry>(&found_); }
  const ValueId* reference() const { return std::get_if<ValueId>(&found_); }
  // Of the value or the reference.
  std::optional<ValueId> id() const;

  // The record's, if this was made by Of.
  int64_t expires_micros() const { return expires_micros_; }

  // It must not be a reference.
  std::optional<StoredEntry> TakeEntry();

 private:
  std::variant<std::monostate, StoredEntry, ValueId> found_;
  int64_t expires_micros_ = 0;
};

// One key's contribution to the database's digest, which does not depend on the order of the keys.
uint64_t DigestTerm(std::string_view key, const Record& record);

}  // namespace qs::internal
