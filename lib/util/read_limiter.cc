#include "lib/util/read_limiter.h"

#include <algorithm>
#include <utility>

#include "lib/util/blocking_call.h"
#include "lib/util/check.h"
#include "lib/util/heap.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kCheckPeriod = absl::Milliseconds(100);
constexpr absl::Duration kStallTimeout = absl::Milliseconds(1700);
constexpr absl::Duration kSendTimeout = absl::Seconds(30);
// Pings and small replies on the same connection must not pass for progress.
constexpr uint64_t kProgressBytes = uint64_t{32} << 10;

}  // namespace

void ReadLimiter::Share::Cover(size_t bytes, bool may_be_locked) {
  if (2 * bytes <= granted_ + kFreeBytes) return;
  limiter_.Grant(*this, 2 * bytes, may_be_locked);
}

void ReadLimiter::Grant(Share& share, size_t bytes, bool may_be_locked) {
  constexpr absl::Duration kMaxWaitUnderLock = absl::Seconds(2);
  QS_DCHECK(bytes > share.granted_);
  std::optional<ScopedBlockingCall> blocking;
  MutexLock lock(mu_);
  const auto place = waiting_.insert(waiting_.end(), &share);
  for (Deadline check_at = Deadline::After(kCheckPeriod);
       overdraft_ != &share && cancelled_ != &share;) {
    if (share.caller_left_ && cancelled_ == nullptr) {
      cancelled_ = &share;
      free_bytes_ += share.granted_;
      changed_.NotifyAll();
      break;
    }
    if (bytes - share.granted_ <= free_bytes_ &&
        (share.replies_ == Replies::kOne || FirstWaitingForOneReply() == nullptr)) {
      free_bytes_ -= bytes - share.granted_;
      break;
    }
    if (overdraft_ == nullptr && NextForOverdraft() == &share) {
      overdraft_ = &share;
      last_overdraft_ = share.replies_;
      overdraft_since_ = Deadline::Now();
      free_bytes_ += share.granted_;
      changed_.NotifyAll();
      break;
    }
    // RocksDB opens a table under a lock, which the read with the overdraft may be waiting for. So
    // if that read has been stuck for long and is not sending, this block is let through uncounted.
    if (may_be_locked && overdraft_ != nullptr && overdraft_since_.elapsed() > kMaxWaitUnderLock &&
        std::ranges::find(senders_, overdraft_, &Sender::share) == senders_.end()) {
      overdraft_since_ = Deadline::Now();
      bytes = share.granted_;
      break;
    }
    if (!blocking) blocking.emplace();
    if (!changed_.Wait(mu_, check_at)) {
      share.caller_left_ = share.caller_ != nullptr && share.caller_->Left();
      AbandonStalled();
      check_at = Deadline::After(kCheckPeriod);
    }
  }
  share.granted_ = bytes;
  waiting_.erase(place);
  // Another read may now be first in line, or no longer have to yield to a single reply.
  if (overdraft_ == nullptr || FirstWaitingForOneReply() == nullptr) changed_.NotifyAll();
}

const ReadLimiter::Share* ReadLimiter::FirstWaitingForOneReply() const {
  const auto first = std::ranges::find(waiting_, Replies::kOne, &Share::replies_);
  return first == waiting_.end() ? nullptr : *first;
}

// At least every other turn goes to the read that has waited longest, so streams never starve.
const ReadLimiter::Share* ReadLimiter::NextForOverdraft() const {
  const Share* const single =
      last_overdraft_ == Replies::kStream ? FirstWaitingForOneReply() : nullptr;
  return single != nullptr || waiting_.empty() ? single : waiting_.front();
}

void ReadLimiter::AbandonStalled() {
  if (!check_senders_at_.passed()) return;
  check_senders_at_ = Deadline::After(kCheckPeriod / 2);
  for (Sender& sender : senders_) {
    if (sender.abandoned) continue;
    Caller& caller = *sender.share->caller_;
    const uint64_t taken = caller.BytesTaken();
    if (!sender.bytes_taken || taken >= *sender.bytes_taken + kProgressBytes) {
      sender.bytes_taken = taken;
      sender.stalled_at = Deadline::After(kStallTimeout);
    }
    sender.abandoned = sender.stalled_at.passed() || sender.overdue_at.passed();
    if (sender.abandoned) caller.Abandon();
  }
}

void ReadLimiter::Share::BeginSending() {
  if (!holding() || caller_ == nullptr) return;
  MutexLock lock(limiter_.mu_);
  limiter_.senders_.push_back({this, Deadline::After(kSendTimeout)});
}

void ReadLimiter::Share::Release() {
  answer_bytes_ = 0;
  if (!holding()) return;
  const size_t bytes = std::exchange(granted_, 0);
  {
    MutexLock lock(limiter_.mu_);
    limiter_.senders_.remove_if([this](const Sender& sender) { return sender.share == this; });
    if (limiter_.overdraft_ == this) {
      limiter_.overdraft_ = nullptr;
    } else if (limiter_.cancelled_ == this) {
      limiter_.cancelled_ = nullptr;
    } else {
      limiter_.free_bytes_ += bytes;
    }
    limiter_.changed_.NotifyAll();
  }
  ReturnFreedPages(bytes);
}

}  // namespace qs::internal
