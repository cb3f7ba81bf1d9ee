// The memory in front of a node's database: the key filter and the hot table.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/memory/hot_table.h"
#include "lib/memory/key_filter.h"

namespace qs::internal {

// Keeps memory from ever contradicting the disk: each change of the database runs inside a call of
// this class, which changes filter and table around it in the right order. `hash` is Hash(key).
class ReadCache {
 public:
  explicit ReadCache(std::unique_ptr<HotTable> table) : table_(std::move(table)) {}

  // These are for readers, and thread-safe.

  // True only if no key with this hash exists.
  bool Excludes(uint64_t hash) const { return filter_.Excludes(hash); }
  bool Find(std::string_view key, uint64_t hash, StoredEntry& entry) {
    return table_->Find(key, hash, entry);
  }
  // Take a ticket before reading the disk. Insert ignores a value that may have changed since.
  HotTable::Ticket ticket() const { return table_->ticket(); }
  void Insert(std::string_view key, uint64_t hash, const StoredEntry& entry,
              HotTable::Ticket ticket) {
    table_->Insert(key, hash, entry, ticket);
  }
  // A seqlock over commits: odd while one is in progress. Reads that see the same even value before
  // and after were not overlapped by a commit.
  uint64_t commit_sequence() const { return commit_sequence_; }

  const KeyFilter& filter() const { return filter_; }
  // An empty filter, to be filled for a rebuild or a resync.
  absl::StatusOr<KeyFilter::Draft> NewFilter(uint64_t keys) { return filter_.Allocate(keys); }
  absl::StatusOr<KeyFilter::Draft> NewFilterOfBits(uint64_t bits) {
    return filter_.AllocateBits(bits);
  }

  // The rest needs the commit lock of LocalDb.

  // `write` makes a commit of the keys with these hashes visible, and `announce` publishes its
  // index.
  absl::Status Commit(std::span<const uint64_t> hashes, absl::FunctionRef<absl::Status()> write,
                      absl::FunctionRef<void()> announce);
  // `swap` puts another database in place of the current one. `filter` holds that one's `keys`
  // keys, or is null.
  void Switch(KeyFilter::Draft filter, uint64_t keys, absl::FunctionRef<void()> swap,
              absl::FunctionRef<void()> announce);
  // The node has caught up, so the filter may begin to say "absent".
  void MarkReady();
  // The database has lost data, so memory gives no answer until the next Switch.
  void Distrust();
  void DropValues();
  // Memory gives no answer ever again.
  void Close();

  // The caller adds to `draft` the `keys` keys that exist now, while Commit adds the later ones.
  void BeginFilterRebuild(KeyFilter::Draft draft, uint64_t keys);
  // Installs `draft` if it is `complete` and no Switch came between. Returns whether it did.
  bool EndFilterRebuild(const KeyFilter::Draft& draft, bool complete);

 private:
  bool committing() const { return commit_sequence_ % 2 != 0; }

  KeyFilter filter_;
  const std::unique_ptr<HotTable> table_;
  bool ready_ = false;
  std::atomic<uint64_t> commit_sequence_ = 0;
};

}  // namespace qs::internal
