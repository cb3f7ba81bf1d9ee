#include "lib/db/log_tail.h"

#include <algorithm>
#include <utility>

#include "lib/util/check.h"

namespace qs::internal {
namespace {

size_t Footprint(const LogTail::Entry& entry) {
  constexpr size_t kAllocatorBytes = 64;
  return sizeof(entry) + kAllocatorBytes + entry.encoded.size();
}

}  // namespace

LogTail::Subscription::Subscription(LogTail& tail, std::function<void()> wake)
    : tail_(tail), wake_(std::move(wake)) {
  ++tail_.subscriptions_;
  if (!wake_) return;
  MutexLock lock(tail_.wakers_mu_);
  place_ = tail_.wakers_.insert(tail_.wakers_.end(), &wake_);
}

LogTail::Subscription::~Subscription() {
  if (wake_) {
    MutexLock lock(tail_.wakers_mu_);
    tail_.wakers_.erase(place_);
  }
  MutexLock lock(tail_.mu_);
  if (--tail_.subscriptions_ == 0) tail_.Clear();
}

LogTail::LogTail(CommitNotifier& notifier)
    : on_heartbeat_or_close_(notifier, CommitNotifier::kHeartbeat | CommitNotifier::kClose,
                             [this] { WakeSubscribers(); }) {}

Index LogTail::LastToSendLocked(const Database& database) const {
  return std::max(database.index(), database.serial() == serial_ ? published_ : 0);
}

Index LogTail::LastToSend(const Database& database) const {
  MutexLock lock(mu_);
  return LastToSendLocked(database);
}

std::shared_ptr<const LogTail::Entry> LogTail::Find(const Database& database, Index index) const {
  if (index <= database.watermarks().log_trimmed) return nullptr;
  MutexLock lock(mu_);
  if (database.serial() != serial_ || entries_.empty() || index > LastToSendLocked(database)) {
    return nullptr;
  }
  const Index first = entries_.front()->decoded.index;
  return index >= first && index - first < entries_.size() ? entries_[index - first] : nullptr;
}

size_t LogTail::bytes() const {
  MutexLock lock(mu_);
  return bytes_;
}

std::shared_ptr<const LogTail::Entry> LogTail::Append(std::string_view encoded) {
  std::shared_ptr<Entry> entry;
  if (subscriptions_ > 0 && encoded.size() <= kMaxEntryBytes) {
    entry = std::make_shared<Entry>(Entry{std::string(encoded), {}});
    entry->decoded = LogEntry::Decode(entry->encoded).value_or(LogEntry());
  }
  MutexLock lock(mu_);
  if (entry == nullptr || entry->decoded.index == 0 || subscriptions_ == 0) {
    Clear();  // It must have no gap.
    return nullptr;
  }
  QS_DCHECK(entries_.empty() || entries_.back()->decoded.index + 1 == entry->decoded.index);
  bytes_ += Footprint(*entries_.emplace_back(entry));
  for (; bytes_ > kMaxBytes; entries_.pop_front()) bytes_ -= Footprint(*entries_.front());
  return entry;
}

void LogTail::PassOn() {
  {
    MutexLock lock(mu_);
    if (entries_.empty() || entries_.back()->decoded.index <= published_) return;
    // Entries that are not on disk yet can be sent only from here.
    if (entries_.front()->decoded.index > published_ + 1) return;
    published_ = entries_.back()->decoded.index;
  }
  WakeSubscribers();
}

void LogTail::Publish(const Database& database) {
  const Index index = database.index();
  std::shared_ptr<const Lineage> lineage = database.lineage();
  {
    MutexLock lock(mu_);
    const bool switched = std::exchange(serial_, database.serial()) != database.serial();
    if (switched) Clear();
    for (; !entries_.empty() && entries_.back()->decoded.index > index; entries_.pop_back()) {
      bytes_ -= Footprint(*entries_.back());
    }
    // What was passed on may have left the tail before a new subscriber came to look for it.
    const bool advanced = std::exchange(published_, index) < index || entries_.empty();
    lineage_.swap(lineage);
    if (!switched && !advanced && lineage == lineage_) return;
  }
  WakeSubscribers();
}

void LogTail::Clear() {
  if (entries_.empty()) return;
  entries_.clear();
  entries_.shrink_to_fit();
  bytes_ = 0;
}

void LogTail::WakeSubscribers() {
  MutexLock lock(wakers_mu_);
  for (const std::function<void()>* wake : wakers_) (*wake)();
}

}  // namespace qs::internal
