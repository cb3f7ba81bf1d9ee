// One committed batch, as it is stored in the log and sent to followers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/storage/format.h"
#include "lib/storage/record.h"

namespace qs::internal {

struct Mutation {
  std::string_view key;
  std::optional<Record> record;  // None for a delete.
};

// Encoded mutations that have been checked: in key order, one for each key. It views the bytes and
// decodes them as it goes, since a decoded mutation can be several times as large.
class MutationList {
 public:
  class Iterator {
   public:
    explicit Iterator(std::string_view encoded) : rest_(encoded) { ++*this; }

    const Mutation& operator*() const { return current_; }
    Iterator& operator++();
    bool operator==(std::default_sentinel_t /*end*/) const { return current_.key.empty(); }

   private:
    std::string_view rest_;
    Mutation current_;
  };

  // Every record must have `index`, unless that is 0.
  static absl::StatusOr<MutationList> Decode(std::string_view encoded, Index index = 0);

  Iterator begin() const { return Iterator(encoded_); }
  std::default_sentinel_t end() const { return {}; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // The oldest format that can hold them.
  uint32_t format() const { return format_; }

 private:
  std::string_view encoded_;
  size_t size_ = 0;
  uint32_t format_ = kFirstFormat;
};

// Views the bytes that it was decoded from.
struct LogEntry {
  // A hash chain: it covers the rest of this entry, values included, and the previous entry's hash.
  uint64_t hash = 0;
  Index index = 0;
  uint64_t epoch = 0;
  int64_t unix_micros = 0;  // By the root's clock.
  uint64_t keys = 0;        // In the database after this entry.
  MutationList mutations;
  std::string_view author = {};
  std::string_view message = {};

  static absl::StatusOr<LogEntry> Decode(std::string_view encoded);
  // Leaves `mutations` empty, and so takes the same time for an entry of any size.
  static absl::StatusOr<LogEntry> DecodeHeader(std::string_view encoded);

  bool attributed() const { return !author.empty() || !message.empty(); }
  // The oldest format that can hold it.
  uint32_t format() const { return attributed() ? kNewestFormat : mutations.format(); }

  // An entry is encoded in three steps: this, AppendMutation for each of its mutations, and Seal,
  // which sets the hash both here and in `encoded`.
  std::string EncodeHeader() const;
  void Seal(std::string& encoded, uint64_t previous_hash);
  // The form in a proxy's log. It keeps the hash, which can then no longer be checked.
  std::string EncodeWithoutValues() const;
};

// Whether a sealed entry is intact and is the successor of the entry with `previous_hash`.
bool Follows(std::string_view encoded, uint64_t previous_hash);

// The oldest format that a reader of this entry must know. It walks the keys but reads no value.
// What cannot be decoded counts as the newest.
uint32_t FormatOfEntry(std::string_view encoded);
// The same for a chunk of the log, in which each entry follows its length.
uint32_t FormatOfEntries(std::string_view entries);

// Key-record pairs, in the encoding that log entries and snapshots share.
void AppendMutation(std::string& out, const Mutation& mutation);
absl::StatusOr<std::vector<Mutation>> DecodeMutations(std::string_view encoded);

}  // namespace qs::internal
