#include "lib/db/commit_notifier.h"

#include <algorithm>
#include <utility>

#include "lib/util/check.h"

namespace qs::internal {

CommitNotifier::Subscription::Subscription(CommitNotifier& notifier, Events events,
                                           std::function<void()> notify)
    : notifier_(notifier), events_(events), notify_(std::move(notify)) {
  MutexLock lock(notifier_.mu_);
  place_ = notifier_.subscriptions_.insert(notifier_.subscriptions_.end(), this);
}

CommitNotifier::Subscription::~Subscription() {
  MutexLock lock(notifier_.mu_);
  notifier_.subscriptions_.erase(place_);
}

CommitNotifier::IndexSubscription::IndexSubscription(CommitNotifier& notifier, Index index,
                                                     std::function<void()> notify)
    : notifier_(notifier), notify_(std::move(notify)) {
  MutexLock lock(notifier_.mu_);
  if (notifier_.closed() || (notifier_.ready() && notifier_.index() >= index)) {
    notify_();
  } else {
    place_ = notifier_.by_index_.emplace(index, this);
  }
}

CommitNotifier::IndexSubscription::~IndexSubscription() {
  MutexLock lock(notifier_.mu_);
  if (place_) notifier_.by_index_.erase(*place_);
}

void CommitNotifier::Announce(Announced position) {
  MutexLock lock(mu_);
  QS_DCHECK(position.generation != generation_ || position.index >= index());
  generation_ = position.generation;
  generation_id_ = position.generation_id;
  index_.store(position.index, std::memory_order_release);
  if (position.ready && !ready_.exchange(true)) Notify(kReady);
  ++changes_;
  Notify(kChange);
  if (ready()) NotifyUpTo(position.index);
}

void CommitNotifier::LowerIndexTo(Index index) {
  MutexLock lock(mu_);
  index_ = std::min(this->index(), index);
}

void CommitNotifier::RequestHeartbeat() {
  MutexLock lock(mu_);
  ++heartbeats_;
  Notify(kHeartbeat);
}

void CommitNotifier::Close() {
  MutexLock lock(mu_);
  closed_ = true;
  Notify(kClose);
  NotifyUpTo(UINT64_MAX);
}

CommitNotifier::Announced CommitNotifier::position() const {
  MutexLock lock(mu_);
  return {ready(), generation_, index(), generation_id_};
}

void CommitNotifier::Notify(Events event) {
  for (const Subscription* subscription : subscriptions_) {
    if ((subscription->events_ & event) != 0) subscription->notify_();
  }
}

void CommitNotifier::NotifyUpTo(Index index) {
  for (auto it = by_index_.begin(); it != by_index_.end() && it->first <= index;
       it = by_index_.erase(it)) {
    it->second->place_.reset();
    it->second->notify_();
  }
}

bool Waiter::Await(absl::FunctionRef<bool()> condition, Deadline deadline) {
  const CommitNotifier::Subscription subscription(notifier_, events_, [this] { Wake(); });
  MutexLock lock(mu_);
  while (!condition() && !notifier_.closed() && woken_.Wait(mu_, deadline)) {
  }
  return condition();
}

void Waiter::Wake() {
  // The lock orders this after a waiter's check of its condition. The signal comes after the lock
  // is released, or the woken thread would at once block on it.
  { MutexLock lock(mu_); }
  woken_.NotifyAll();
}

}  // namespace qs::internal
