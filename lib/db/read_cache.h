// The memory in front of a node's database: the key filter, the hot table and the shared view.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lib/memory/hot_table.h"
#include "lib/memory/key_filter.h"
#include "lib/memory/shared_header.h"
#include "lib/storage/meta.h"
#include "lib/util/mutex.h"

namespace qs::internal {

class SharedState;
class SharedView;
class Transaction;

// What a read sees: one index of one copy of the data.
struct ReadPoint {
  Index index = 0;
  uint64_t era = 0;

  bool operator==(const ReadPoint&) const = default;
};

// Keeps memory from ever contradicting the disk: each change of the database runs inside a call of
// this class, which changes filter and table around it in the right order. `hash` is Hash(key).
class ReadCache {
 public:
  explicit ReadCache(std::unique_ptr<HotTable> table);
  ~ReadCache();

  // These are for readers, and thread-safe.

  // True only if no key with this hash exists.
  bool Excludes(uint64_t hash) const { return filter_.Excludes(hash); }
  const KeyFilter& filter() const { return filter_; }
  // Every value here is the current one.
  const HotReader& values() const { return values_; }
  const HotTable& table() const { return *table_; }
  // Null unless other processes can attach.
  SharedState* shared_state() const { return shared_state_.get(); }

  // Take a ticket before reading the disk. Offer refuses a value that may have changed since.
  HotTable::Ticket ticket() const { return table_->ticket(); }
  Offered Offer(std::string_view key, uint64_t hash, const HotValue& value, HotTable::Ticket ticket,
                Demand demand) {
    return table_->Offer(key, hash, value, ticket, demand);
  }
  void Tidy(Deadline deadline) { table_->Tidy(deadline); }

  // A seqlock over commits: odd while one is in progress, and the disk may be ahead of the index
  // that the node has announced.
  uint64_t commit_sequence() const { return commit_sequence_; }
  // As in SharedHeader.
  uint64_t era() const { return header_.era(); }
  bool StillIs(uint64_t era) const { return header_.StillIs(era); }

  // The view that readers share until the next commit; null if there is none.
  std::shared_ptr<SharedView> shared_view() const;
  // Does nothing if a commit has overlapped the making of `view`, which began at `sequence`.
  void ShareView(std::shared_ptr<SharedView> view, uint64_t sequence);
  void DropSharedView();

  // An empty filter, to be filled for a rebuild or a resync.
  absl::StatusOr<KeyFilter::Draft> NewFilter(uint64_t keys) { return filter_.Allocate(keys); }
  absl::StatusOr<KeyFilter::Draft> NewFilterOfBits(uint64_t bits) {
    return filter_.AllocateBits(bits);
  }

  // The rest needs the commit lock of LocalDb.

  // For TransactionHooks::wants_value.
  bool WantsNewValue(uint64_t hash, bool stored) const;
  // Commits `transaction`, and has `announce` publish its index.
  absl::Status Commit(Transaction& transaction, absl::Time now, absl::FunctionRef<void()> announce);
  // `swap` puts another database, with this `head`, in place of the current one. `filter` holds
  // that one's keys, or is null.
  void Switch(KeyFilter::Draft filter, const Head& head, absl::FunctionRef<void()> swap,
              absl::FunctionRef<void()> announce);
  // Tells attached readers where the node stands. Call it wherever the node announces that.
  void Announce(const HistoryPosition& position, uint64_t keys);
  // The node has caught up, so memory may begin to answer.
  void MarkReady();
  // The database has lost data, so memory gives no answer until the next Switch.
  void Distrust();
  void DropValues();
  // Memory gives this process no answer ever again. Attached readers keep what it held.
  void Close();

  // The caller adds to `draft` the `keys` keys that exist now, at index `at`. Commit adds the later
  // ones.
  void BeginFilterRebuild(KeyFilter::Draft draft, uint64_t keys, Index at);
  // Installs `draft` if it is `complete` and no Switch came between. Returns whether it did.
  bool EndFilterRebuild(const KeyFilter::Draft& draft, bool complete);

 private:
  bool committing() const { return commit_sequence_ % 2 != 0; }
  void BeginCommit();
  void EndCommit();
  void Serve(bool serve);

  KeyFilter filter_;
  const HotReader values_;
  const std::unique_ptr<HotTable> table_;
  const std::unique_ptr<SharedHeader> private_header_;  // If the table has none.
  SharedHeader& header_;
  const std::unique_ptr<SharedState> shared_state_;

  // What follows changes with each commit, so it is kept off the lines that every read loads.
  alignas(128) std::atomic<uint64_t> commit_sequence_ = 0;
  bool ready_ = false;
  bool serving_ = false;
  alignas(128) mutable Mutex view_mu_;  // Never held across another lock.
  std::shared_ptr<SharedView> view_ ABSL_GUARDED_BY(view_mu_);
};

}  // namespace qs::internal
