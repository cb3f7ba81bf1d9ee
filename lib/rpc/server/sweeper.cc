#include "lib/rpc/server/sweeper.h"

#include <algorithm>

#include "lib/rpc/server/call.h"

namespace qs::internal {

Sweeper::Member::Member(Sweeper& sweeper, Call& call) : sweeper_(sweeper) {
  const Credentials& caller = call.credentials();
  group_ = sweeper.groups_.try_emplace({caller.authorization, caller.database}).first;
  place_ = group_->second.insert(group_->second.end(), &call);
  sweeper.Schedule();
}

Sweeper::Member::~Member() {
  group_->second.erase(place_);
  if (group_->second.empty()) sweeper_.groups_.erase(group_);
}

Sweeper::Chore::Chore(Sweeper& sweeper, std::function<void()> chore)
    : sweeper_(sweeper), place_(sweeper.chores_.insert(sweeper.chores_.end(), std::move(chore))) {
  sweeper.Schedule();
}

void Sweeper::Schedule() {
  constexpr absl::Duration kPeriod = absl::Milliseconds(200);
  if (std::exchange(scheduled_, true)) return;
  loop_.RunAt(Deadline::After(kPeriod), [this] { Sweep(); });
}

// Wakers and chores only post to the loop, so no call ends during a sweep.
void Sweeper::Sweep() {
  constexpr size_t kChoresPerSweep = 32;
  for (const auto& [credentials, calls] : groups_) {
    if (calls.front()->MayGoOnReading()) continue;
    for (Call* call : calls) call->Waker()();
  }
  for (size_t left = std::min(chores_.size(), kChoresPerSweep); left > 0; --left) {
    chores_.splice(chores_.end(), chores_, chores_.begin());
    chores_.back()();
  }
  scheduled_ = false;
  if (!groups_.empty() || !chores_.empty()) Schedule();
}

}  // namespace qs::internal
