#include "lib/db/read_cache.h"

#include <span>

#include "lib/db/shared_state.h"
#include "lib/memory/shared_memory.h"
#include "lib/storage/transaction.h"
#include "lib/util/check.h"
#include "lib/util/test_point.h"

namespace qs::internal {

ReadCache::ReadCache(std::unique_ptr<HotTable> table)
    : filter_(table->shared_memory()),
      values_(table->reader()),
      table_(std::move(table)),
      private_header_(table_->shared_memory() ? nullptr : std::make_unique<SharedHeader>()),
      header_(private_header_ ? *private_header_ : table_->shared_memory()->header()),
      shared_state_(private_header_ ? nullptr : std::make_unique<SharedState>(*table_)) {}

ReadCache::~ReadCache() = default;

std::shared_ptr<SharedView> ReadCache::shared_view() const {
  MutexLock lock(view_mu_);
  return view_;
}

void ReadCache::ShareView(std::shared_ptr<SharedView> view, uint64_t sequence) {
  MutexLock lock(view_mu_);
  if (sequence % 2 == 0 && commit_sequence_ == sequence) view_.swap(view);
}

void ReadCache::DropSharedView() {
  std::shared_ptr<SharedView> dropped;  // Destroyed outside the lock.
  MutexLock lock(view_mu_);
  dropped.swap(view_);
}

// Reads of the present take no more than a look at the table, so it must stay empty for as long as
// the node may not answer.
bool ReadCache::WantsNewValue(uint64_t hash, bool stored) const {
  return serving_ && table_->enabled() &&
         ((stored && !table_->overfull(hash)) || values_.MayHold(hash));
}

void ReadCache::BeginCommit() {
  QS_DCHECK(!committing());
  ++commit_sequence_;
  DropSharedView();
  if (shared_state_) shared_state_->BeginChange();
}

void ReadCache::EndCommit() {
  ++commit_sequence_;
  if (shared_state_) shared_state_->EndChange();
}

absl::Status ReadCache::Commit(Transaction& transaction, absl::Time now,
                               absl::FunctionRef<void()> announce) {
  constexpr size_t kLookAhead = 8;
  const std::span<const uint64_t> hashes = transaction.hashes();
  // Memory must stop contradicting the new data before any reader can see that data on disk.
  BeginCommit();
  filter_.Add(hashes);
  const HotTable::Heats heats = table_->Invalidate(hashes);
  const auto update = [&](size_t i, std::string_view key, const Record& record) {
    if (i + kLookAhead < hashes.size()) values_.PrefetchBucket(hashes[i + kLookAhead]);
    table_->Update(key, hashes[i], HotValue::Stored(record.id, *record.bytes), heats[i]);
  };
  QS_TEST_POINT("a commit has emptied its keys from memory");
  absl::Status status = transaction.Commit(now);
  QS_TEST_POINT("a commit is on disk and not yet in memory");
  if (status.ok() && shared_state_) shared_state_->NoteShown(transaction.head().index, era());
  if (status.ok()) transaction.VisitNewValues(update);
  table_->EndCommit();
  QS_TEST_POINT("a commit is in memory and not yet announced");
  announce();
  EndCommit();
  return status;
}

void ReadCache::Switch(KeyFilter::Draft filter, const Head& head, absl::FunctionRef<void()> swap,
                       absl::FunctionRef<void()> announce) {
  // The filter and the hot table stop answering first, so that all reads change database at the
  // swap.
  BeginCommit();
  ++header_.switch_sequence;
  filter_.Install(nullptr, 0, KeyFilter::kNow);
  if (shared_state_) shared_state_->ForgetFreshness();
  Serve(ready_);
  table_->InvalidateAll();
  QS_TEST_POINT("a resync has emptied memory");
  swap();
  QS_TEST_POINT("a resync has swapped the data");
  table_->EndCommit();
  filter_.Install(std::move(filter), head.keys, head.index);
  announce();
  ++header_.switch_sequence;
  EndCommit();
}

void ReadCache::Serve(bool serve) {
  serving_ = serve;
  filter_.Serve(serve);
  if (shared_state_) shared_state_->Serve(serve);
}

void ReadCache::Announce(const HistoryPosition& position, uint64_t keys) {
  if (shared_state_) shared_state_->Announce(position, keys);
}

void ReadCache::MarkReady() {
  ready_ = true;
  Serve(true);
}

void ReadCache::Distrust() {
  QS_TEST_POINT("damage makes memory stop answering");
  Serve(false);
  DropValues();
}

void ReadCache::DropValues() {
  BeginCommit();
  table_->InvalidateAll();
  table_->EndCommit();
  EndCommit();
}

// This commit never ends, so no value is taken and no view is shared again.
void ReadCache::Close() {
  if (shared_state_) {
    table_->Abandon();
    table_->shared_memory()->Withdraw();
  }
  BeginCommit();
  filter_.Install(nullptr, 0, KeyFilter::kNow);
  table_->InvalidateAll();
}

void ReadCache::BeginFilterRebuild(KeyFilter::Draft draft, uint64_t keys, Index at) {
  filter_.BeginRebuild(std::move(draft), keys, at);
}

bool ReadCache::EndFilterRebuild(const KeyFilter::Draft& draft, bool complete) {
  QS_DCHECK(!committing());
  return filter_.EndRebuild(draft, complete);
}

}  // namespace qs::internal
