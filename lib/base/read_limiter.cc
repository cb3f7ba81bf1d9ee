#include "lib/base/read_limiter.h"

#include <algorithm>

#include "lib/base/heap.h"

namespace qs::internal {

void ReadLimiter::Claim::Cover(size_t bytes, bool may_be_locked) {
  if (2 * bytes <= granted_ + kFreeBytes) return;
  limiter_.Grant(*this, 2 * bytes, may_be_locked);
}

void ReadLimiter::Grant(Claim& claim, size_t bytes, bool may_be_locked) {
  constexpr absl::Duration kLookEvery = absl::Milliseconds(200);
  constexpr absl::Duration kLongestWaitUnderLock = absl::Seconds(2);
  MutexLock lock(mu_);
  const auto place = waiting_.insert(waiting_.end(), &claim);
  for (Deadline look_at = Deadline::After(kLookEvery); outside_ != &claim;) {
    if (bytes - claim.granted_ <= free_bytes_) {
      free_bytes_ -= bytes - claim.granted_;
      break;
    }
    if (outside_ == nullptr && place == waiting_.begin()) {
      outside_ = &claim;
      outside_since_ = Deadline::Now();
      free_bytes_ += claim.granted_;
      changed_.NotifyAll();
      break;
    }
    // RocksDB opens a table under a lock, which the read outside the limit may be waiting for. So
    // while that read is stuck short of sending, one block in a while goes uncounted.
    if (may_be_locked && outside_ != nullptr && outside_since_.elapsed() > kLongestWaitUnderLock &&
        std::ranges::find(senders_, outside_, &Sender::claim) == senders_.end()) {
      outside_since_ = Deadline::Now();
      bytes = claim.granted_;
      break;
    }
    if (!changed_.Wait(mu_, look_at)) {
      AbandonOverdue();
      look_at = Deadline::After(kLookEvery);
    }
  }
  claim.granted_ = bytes;
  waiting_.erase(place);
  if (outside_ == nullptr) changed_.NotifyAll();  // Another may be first in line now.
}

void ReadLimiter::AbandonOverdue() {
  for (Sender& sender : senders_) {
    if (!sender.overdue_at.passed()) continue;
    sender.overdue_at = Deadline::Never();
    sender.claim->abandon_();
  }
}

bool ReadLimiter::Claim::Send(size_t bytes, absl::FunctionRef<bool()> write) {
  Cover(bytes, /*may_be_locked=*/false);
  if (!holding() || !abandon_) return write();
  std::list<Sender>::iterator sender;
  {
    const Deadline overdue_at =
        Deadline::After(absl::Seconds(std::min<size_t>(2 + (bytes >> 20), 30)));
    MutexLock lock(limiter_.mu_);
    sender = limiter_.senders_.insert(limiter_.senders_.end(), {this, overdue_at});
  }
  const bool sent = write();
  MutexLock lock(limiter_.mu_);
  limiter_.senders_.erase(sender);
  return sent;
}

void ReadLimiter::Claim::Release() {
  answer_bytes_ = 0;
  if (!holding()) return;
  ReturnFreedPages(granted_);
  MutexLock lock(limiter_.mu_);
  if (limiter_.outside_ == this) {
    limiter_.outside_ = nullptr;
  } else {
    limiter_.free_bytes_ += granted_;
  }
  granted_ = 0;
  limiter_.changed_.NotifyAll();
}

}  // namespace qs::internal
