// Turns log entries into one atomic write of data, history, log and head.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/storage/database.h"
#include "lib/storage/log_entry.h"

namespace qs::internal {

struct TransactionHooks {
  // False only if no key with this hash exists, which saves a read.
  std::function<bool(uint64_t hash)> may_exist;
  AdmitValue keep_value;
  // Whether VisitNewValues should give this key's value, which is `stored` on this node's disk or
  // not. Null for no key's.
  std::function<bool(uint64_t hash, bool stored)> wants_value = nullptr;
  // Sees each entry as it is logged, before the commit. The root's `entry` lacks its mutations.
  std::function<void(const LogEntry& entry, std::string_view encoded)> on_entry = nullptr;
};

// Only one may exist for a database at a time. It copies no key or value that it applies, so they
// must last for as long as it is borrowing(). After an error it must be dropped.
class Transaction {
 public:
  Transaction(Database& database, TransactionHooks hooks);

  Database& database() const { return database_; }
  // As of the entries appended so far.
  const Head& head() const { return head_; }
  // Whether no entry has been appended, so that the database's own iterators show its data.
  bool empty() const { return head_.index == before_.index; }
  // The time of the entry at head(), or 0 if the log does not have it.
  int64_t HeadMicros();
  // The result is valid until the next call.
  absl::StatusOr<std::optional<Record>> Current(std::string_view key);

  // `encoded` is the sealed `entry`, which must be the next.
  absl::Status Append(const LogEntry& entry, std::string_view encoded);
  void MarkReady() { head_.ready = true; }

  // The steps of Append, for the root, which finds out what its entry holds on the way. First
  // Retire each record that the entry replaces, which moves it into history. Then either
  // AbandonEntry, which undoes that, or Log the entry and Apply each of its mutations.
  void BeginEntry();
  void Retire(std::string_view key, const Record& old);
  void AbandonEntry();
  absl::Status Log(const LogEntry& entry, size_t mutations, std::string_view encoded);
  void Apply(const Mutation& mutation);

  // Further entries belong in another commit. A short entry can replace many large records.
  bool full() const { return has_large_entry_ || replaced_bytes_ > (uint64_t{32} << 20); }
  bool borrowing() const { return !full() || !new_values_.empty(); }

  // Of each key that changes.
  std::span<const uint64_t> hashes() const { return hashes_; }
  absl::Status Commit(absl::Time now);
  // Visits the wanted keys that end the transaction with a value, and none that a later entry
  // changed again. `position` is the key's in hashes().
  void VisitNewValues(
      absl::FunctionRef<void(size_t position, std::string_view key, const Record&)> visit) const;

 private:
  friend class FullLayout;
  friend class SeparatedLayout;

  // There may be millions, so this is smaller than a Mutation and a position would be.
  struct NewValue {
    ValueId id;
    const char* key;
    const char* stored;
    uint32_t position;
    uint32_t key_bytes;
    uint32_t stored_bytes;
  };

  void Put(Column column, std::string_view key, const Record& record);

  Database& database_;
  const TransactionHooks hooks_;
  const Head before_;
  Head head_;
  Engine::WriteSet writes_;
  std::vector<uint64_t> hashes_;
  std::vector<NewValue> new_values_;
  uint32_t format_ = kFirstFormat;
  int64_t earliest_expiry_ = Expiry::kNever;
  // The keys that were changed. Each entry sees those before it through this. A large entry is the
  // last, so that its keys need no room here.
  absl::flat_hash_map<std::string_view, std::optional<Record>> known_;
  bool has_large_entry_ = false;
  uint64_t replaced_bytes_ = 0;
  uint64_t replaced_before_entry_ = 0;
  std::string current_;
  std::string scratch_;
};

}  // namespace qs::internal
