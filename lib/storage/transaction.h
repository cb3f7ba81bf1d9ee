// Turns log entries into one atomic write of data, history, log and head.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "lib/storage/database.h"
#include "lib/storage/log_entry.h"

namespace qs::internal {

// Only one may exist for a database at a time. Every key and value given to it must outlive it.
// After an error it must be dropped.
class Transaction {
 public:
  struct Advice {
    // False only if no key with this hash exists, which saves a read.
    std::function<bool(uint64_t hash)> may_exist;
    // Whether a proxy whose values take `used_bytes` has room for another.
    std::function<bool(std::string_view key, uint64_t bytes, uint64_t used_bytes)> keep_value;
  };

  Transaction(Database& database, Advice advice);

  Database& database() const { return database_; }
  // As of the entries appended so far.
  const Head& head() const { return head_; }
  absl::StatusOr<std::optional<Record>> Current(std::string_view key);

  // `encoded` is the sealed `entry`, which must be the next.
  absl::Status Append(const LogEntry& entry, std::string_view encoded);
  void MarkReady() { head_.ready = true; }

  // The old records that are held in memory, to go into history. A short entry can replace many.
  uint64_t read_bytes() const { return read_size_; }
  // Further entries belong in another commit.
  bool full() const { return read_size_ > (uint64_t{32} << 20); }

  // Of each key that changes.
  std::span<const uint64_t> hashes() const { return hashes_; }
  absl::Status Commit(absl::Time now);

 private:
  absl::Status ApplyWithHistory(const Mutation& mutation);
  void ApplyOnProxy(const Mutation& mutation);

  Database& database_;
  const Advice advice_;
  const Head before_;
  Head head_;
  Engine::WriteSet writes_;
  std::vector<uint64_t> hashes_;
  // Keys that were read or changed. Each entry sees those before it through this.
  absl::flat_hash_map<std::string_view, std::optional<Record>> known_;
  std::deque<std::string> read_bytes_;
  uint64_t read_size_ = 0;
  std::string scratch_;
};

}  // namespace qs::internal
