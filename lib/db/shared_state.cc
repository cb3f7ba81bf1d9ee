#include "lib/db/shared_state.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "lib/memory/shared_memory.h"

namespace qs::internal {

SharedState::SharedState(const HotTable& table)
    : table_(table), header_(table.shared_memory()->header()) {}

void SharedState::BeginChange() {
  MutexLock lock(mu_);
  changing_ = true;
  ++header_.losses;
}

void SharedState::EndChange() {
  MutexLock lock(mu_);
  changing_ = false;
  MarkIfComplete();
}

void SharedState::Serve(bool serve) {
  MutexLock lock(mu_);
  serving_ = serve;
  ++header_.losses;
}

void SharedState::ForgetFreshness() {
  MutexLock lock(mu_);
  header_.fresh_at = SharedHeader::kNeverFresh;
}

void SharedState::Announce(const HistoryPosition& position, uint64_t keys) {
  {
    MutexLock lock(mu_);
    keys_ = keys;
    if (header_.generation_id != position.generation_id || header_.ready != position.ready ||
        header_.generation != position.generation || header_.database != position.database) {
      ++header_.position_sequence;
      // An index is lowered before its generation shows, and raised after.
      if (position.index < header_.index) header_.index = position.index;
      header_.database = position.database;
      header_.generation = position.generation;
      header_.generation_id = position.generation_id;
      header_.index = position.index;
      header_.ready = position.ready;
      ++header_.position_sequence;
    }
    header_.index = position.index;
    ++header_.announcements;
  }
  syscall(SYS_futex, &header_.announcements, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void SharedState::NoteShown(Index index, uint64_t era) {
  if (index <= header_.index) return;
  MutexLock lock(mu_);
  if (header_.StillIs(era) && index > header_.index) header_.index = index;
}

void SharedState::Refresh(absl::FunctionRef<absl::Duration()> fresh_at) {
  MutexLock lock(mu_);
  // The conversion saturates, so an unknown time becomes kNeverFresh.
  if (header_.switch_sequence % 2 == 0) header_.fresh_at = absl::ToInt64Microseconds(fresh_at());
  MarkIfComplete();
}

// Between commits every item is a key that exists, so equal counts mean that the table has them
// all.
void SharedState::MarkIfComplete() {
  const uint64_t mark = header_.losses + 1;
  if (changing_ || !serving_ || header_.complete_mark == mark) return;
  if (table_.size() == keys_) header_.complete_mark = mark;
}

}  // namespace qs::internal
