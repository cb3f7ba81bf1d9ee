#include "lib/db/read_cache.h"

#include "lib/util/check.h"

namespace qs::internal {

absl::Status ReadCache::Commit(std::span<const uint64_t> hashes,
                               absl::FunctionRef<absl::Status()> write,
                               absl::FunctionRef<void()> announce) {
  QS_DCHECK(!committing());
  // Memory must stop contradicting the new data before any reader can see that data on disk.
  ++commit_sequence_;
  filter_.Add(hashes);
  table_->Invalidate(hashes);
  absl::Status status = write();
  table_->EndCommit();
  announce();
  ++commit_sequence_;
  return status;
}

void ReadCache::Switch(KeyFilter::Draft filter, uint64_t keys, absl::FunctionRef<void()> swap,
                       absl::FunctionRef<void()> announce) {
  QS_DCHECK(!committing());
  // While neither filter nor hot table answers, switching the database switches every read.
  ++commit_sequence_;
  filter_.Install(nullptr, 0);
  filter_.Serve(ready_);
  table_->InvalidateAll();
  swap();
  table_->EndCommit();
  filter_.Install(std::move(filter), keys);
  announce();
  ++commit_sequence_;
}

void ReadCache::MarkReady() {
  ready_ = true;
  filter_.Serve(true);
}

void ReadCache::Distrust() {
  filter_.Serve(false);
  DropValues();
}

void ReadCache::DropValues() {
  QS_DCHECK(!committing());
  table_->InvalidateAll();
  table_->EndCommit();
}

void ReadCache::Close() {
  filter_.Install(nullptr, 0);
  table_->InvalidateAll();  // This commit never ends, so nothing is inserted again.
}

void ReadCache::BeginFilterRebuild(KeyFilter::Draft draft, uint64_t keys) {
  filter_.BeginRebuild(std::move(draft), keys);
}

bool ReadCache::EndFilterRebuild(const KeyFilter::Draft& draft, bool complete) {
  QS_DCHECK(!committing());
  return filter_.EndRebuild(draft, complete);
}

}  // namespace qs::internal
