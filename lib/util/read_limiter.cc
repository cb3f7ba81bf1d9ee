#include "lib/util/read_limiter.h"

#include <algorithm>
#include <utility>

#include "lib/util/heap.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kLookEvery = absl::Milliseconds(100);
constexpr absl::Duration kLongestStall = absl::Milliseconds(1700);
constexpr absl::Duration kLongestSend = absl::Seconds(30);
// Pings and small replies on the same connection must not pass for progress.
constexpr uint64_t kProgressBytes = uint64_t{32} << 10;

}  // namespace

void ReadLimiter::Claim::Cover(size_t bytes, bool may_be_locked) {
  if (2 * bytes <= granted_ + kFreeBytes) return;
  limiter_.Grant(*this, 2 * bytes, may_be_locked);
}

void ReadLimiter::Grant(Claim& claim, size_t bytes, bool may_be_locked) {
  constexpr absl::Duration kLongestWaitUnderLock = absl::Seconds(2);
  MutexLock lock(mu_);
  const auto place = waiting_.insert(waiting_.end(), &claim);
  for (Deadline look_at = Deadline::After(kLookEvery); outside_ != &claim && leaving_ != &claim;) {
    if (claim.caller_left_ && leaving_ == nullptr) {
      leaving_ = &claim;
      free_bytes_ += claim.granted_;
      changed_.NotifyAll();
      break;
    }
    if (bytes - claim.granted_ <= free_bytes_ &&
        (claim.replies_ == Replies::kOne || FirstWaitingForOneReply() == nullptr)) {
      free_bytes_ -= bytes - claim.granted_;
      break;
    }
    if (outside_ == nullptr && NextOutside() == &claim) {
      outside_ = &claim;
      last_outside_ = claim.replies_;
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
      claim.caller_left_ = claim.caller_ != nullptr && claim.caller_->Left();
      AbandonStalled();
      look_at = Deadline::After(kLookEvery);
    }
  }
  claim.granted_ = bytes;
  waiting_.erase(place);
  // Another may be first in line now, or need give way no longer.
  if (outside_ == nullptr || FirstWaitingForOneReply() == nullptr) changed_.NotifyAll();
}

const ReadLimiter::Claim* ReadLimiter::FirstWaitingForOneReply() const {
  const auto first = std::ranges::find(waiting_, Replies::kOne, &Claim::replies_);
  return first == waiting_.end() ? nullptr : *first;
}

// At least every other turn goes to the read that has waited longest, so streams never starve.
const ReadLimiter::Claim* ReadLimiter::NextOutside() const {
  const Claim* const single =
      last_outside_ == Replies::kStream ? FirstWaitingForOneReply() : nullptr;
  return single != nullptr || waiting_.empty() ? single : waiting_.front();
}

void ReadLimiter::AbandonStalled() {
  if (!look_at_senders_at_.passed()) return;
  look_at_senders_at_ = Deadline::After(kLookEvery / 2);
  for (Sender& sender : senders_) {
    if (sender.abandoned) continue;
    Caller& caller = *sender.claim->caller_;
    const uint64_t taken = caller.BytesTaken();
    if (!sender.bytes_taken || taken >= *sender.bytes_taken + kProgressBytes) {
      sender.bytes_taken = taken;
      sender.stalled_at = Deadline::After(kLongestStall);
    }
    sender.abandoned = sender.stalled_at.passed() || sender.overdue_at.passed();
    if (sender.abandoned) caller.Abandon();
  }
}

bool ReadLimiter::Claim::Send(size_t bytes, absl::FunctionRef<bool()> write) {
  Cover(bytes, /*may_be_locked=*/false);
  if (!holding() || caller_ == nullptr) return write();
  std::list<Sender>::iterator sender;
  {
    MutexLock lock(limiter_.mu_);
    sender =
        limiter_.senders_.insert(limiter_.senders_.end(), {this, Deadline::After(kLongestSend)});
  }
  const bool sent = write();
  MutexLock lock(limiter_.mu_);
  limiter_.senders_.erase(sender);
  return sent;
}

void ReadLimiter::Claim::Release() {
  answer_bytes_ = 0;
  if (!holding()) return;
  const size_t bytes = std::exchange(granted_, 0);
  {
    MutexLock lock(limiter_.mu_);
    if (limiter_.outside_ == this) {
      limiter_.outside_ = nullptr;
    } else if (limiter_.leaving_ == this) {
      limiter_.leaving_ = nullptr;
    } else {
      limiter_.free_bytes_ += bytes;
    }
    limiter_.changed_.NotifyAll();
  }
  ReturnFreedPages(bytes);
}

}  // namespace qs::internal
