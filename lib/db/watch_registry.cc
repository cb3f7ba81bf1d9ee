#include "lib/db/watch_registry.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace qs::internal {

WatchRegistry::Registration::Registration(WatchRegistry& registry, const std::string& prefix,
                                          absl::Duration max_age, LogHolds::Hold& hold)
    : registry_(registry), max_age_(max_age), hold_(hold) {
  MutexLock lock(registry_.mu_);
  matched_after_ = registry_.matched_;
  by_prefix_ = registry_.by_prefix_.emplace(prefix, this);
  if (max_age == absl::InfiniteDuration()) return;
  by_max_age_ = registry_.by_max_age_.emplace(max_age, this);
  if (*by_max_age_ == registry_.by_max_age_.begin()) registry_.ScheduleAgeCheck();
}

WatchRegistry::Registration::~Registration() {
  MutexLock lock(registry_.mu_);
  registry_.by_prefix_.erase(by_prefix_);
  if (by_max_age_) registry_.by_max_age_.erase(*by_max_age_);
  registry_.to_wake_.erase(this);
}

void WatchRegistry::Registration::MoveTo(uint64_t serial, const Cursor& cursor) {
  MutexLock lock(registry_.mu_);
  place_ = cursor;
  tracked_ = serial == registry_.serial_;
  if (tracked_ && last_hit_ <= cursor.index) first_hit_ = kNoHit;
  idle() ? hold_.Release() : hold_.Renew(cursor.index);
}

void WatchRegistry::Registration::Forget() {
  MutexLock lock(registry_.mu_);
  place_.reset();
  tracked_ = false;
  WakeLocked();
}

std::optional<Cursor> WatchRegistry::Registration::place() const {
  MutexLock lock(registry_.mu_);
  return PlaceLocked();
}

std::optional<Cursor> WatchRegistry::Registration::PlaceLocked() const {
  if (!tracked_ || place_->index < matched_after_) return place_;
  const Index before_hits = std::min(registry_.index_, first_hit_ - 1);
  return before_hits > place_->index ? registry_.lineage_->CursorAt(before_hits) : place_;
}

bool WatchRegistry::Registration::PrepareToWait(std::optional<uint64_t> seen) {
  if (cancelled_ || registry_.closed_) return false;
  if (by_max_age_ && registry_.ready_ && registry_.freshness_.age() > max_age_) return false;
  if (tracked_ ? PlaceLocked()->index < registry_.index_ : seen != registry_.publications()) {
    return false;
  }
  if (!idle()) registry_.to_wake_.insert(this);
  return true;
}

void WatchRegistry::Registration::Await(std::optional<uint64_t> seen, Deadline deadline) {
  MutexLock lock(registry_.mu_);
  if (PrepareToWait(seen)) woken_.Wait(registry_.mu_, deadline);
}

void WatchRegistry::Registration::OnReady(std::optional<uint64_t> seen,
                                          std::function<void()> ready) {
  std::function<void()> replaced;  // Destroyed outside the lock.
  {
    MutexLock lock(registry_.mu_);
    replaced.swap(ready_);
    if (PrepareToWait(seen)) return ready_.swap(ready);
  }
  if (ready) ready();
}

void WatchRegistry::Registration::OnWake(std::function<void()> ready) {
  MutexLock lock(registry_.mu_);
  ready_.swap(ready);
}

void WatchRegistry::Registration::Wake() {
  MutexLock lock(registry_.mu_);
  WakeLocked();
}

void WatchRegistry::Registration::Cancel() {
  cancelled_ = true;
  Wake();
}

void WatchRegistry::Registration::WakeLocked() {
  woken_.NotifyOne();
  if (ready_) std::exchange(ready_, nullptr)();
}

WatchRegistry::WatchRegistry(CommitNotifier& notifier, const Freshness& freshness)
    : freshness_(freshness), on_close_(notifier, CommitNotifier::kClose, [this] { Close(); }) {}

WatchRegistry::~WatchRegistry() { timer_guard_.Close(); }

void WatchRegistry::Match(Index index, absl::FunctionRef<MutationList()> mutations) {
  MutexLock lock(mu_);
  matched_ = std::max(matched_, index);
  if (by_prefix_.empty()) return;
  // The keys are in order. A prefix of one that sorts before an earlier key is a prefix of that key
  // too, so a key can add hits only once it has reached the next prefix.
  auto next = by_prefix_.begin();
  for (const Mutation& mutation : mutations()) {
    if (mutation.key < next->first) continue;
    NoteHits(mutation.key, index);
    next = by_prefix_.upper_bound(mutation.key);
    if (next == by_prefix_.end()) return;
  }
}

// Finds the prefixes of `key`, longest first. The last prefix that sorts no later than the key is
// either one of them, or shares with the key a part that all of them lie within.
void WatchRegistry::NoteHits(std::string_view key, Index index) {
  for (auto it = by_prefix_.upper_bound(key); it != by_prefix_.begin();) {
    const auto& [prefix, watcher] = *std::prev(it);
    if (!key.starts_with(prefix)) {
      key = {key.begin(), std::ranges::mismatch(key, prefix).in1};
      it = by_prefix_.upper_bound(key);
      continue;
    }
    if (watcher->idle()) watcher->hold_.Renew(index - 1);
    watcher->first_hit_ = std::min(watcher->first_hit_, index);
    watcher->last_hit_ = std::max(watcher->last_hit_, index);
    to_wake_.insert(watcher);
    --it;
  }
}

void WatchRegistry::Publish(const Database& database) {
  const Head head = database.head();
  std::shared_ptr<const Lineage> lineage = database.lineage();
  MutexLock lock(mu_);
  if (std::exchange(serial_, database.serial()) != database.serial()) {
    // The data has changed without any entry. Each watcher must find its place in the new history.
    matched_ = head.index;
    for (const auto& [prefix, watcher] : by_prefix_) {
      watcher->place_ = watcher->PlaceLocked();
      if (watcher->tracked_) watcher->hold_.Renew(watcher->place_->index);
      watcher->tracked_ = false;
      watcher->matched_after_ = head.index;
      watcher->first_hit_ = Registration::kNoHit;
      watcher->last_hit_ = 0;
      to_wake_.insert(watcher);
    }
  }
  index_ = head.index;
  ready_ = head.ready;
  lineage_.swap(lineage);
  ++publications_;
  for (Registration* watcher : to_wake_) watcher->WakeLocked();
  to_wake_.clear();
}

void WatchRegistry::Close() {
  MutexLock lock(mu_);
  closed_ = true;
  if (age_timer_) Runtime::System().CancelTimer(*age_timer_);
  for (const auto& [prefix, watcher] : by_prefix_) watcher->WakeLocked();
}

void WatchRegistry::ScheduleAgeCheck() {
  // The age can also jump, as when a root is deposed or the machine was suspended.
  constexpr absl::Duration kLongestPause = absl::Milliseconds(500);
  constexpr absl::Duration kShortestPause = absl::Milliseconds(10);
  if (closed_ || by_max_age_.empty()) return;
  if (age_timer_) Runtime::System().CancelTimer(*age_timer_);
  const absl::Duration age = freshness_.age();
  // A watcher that is stale now is not waiting, but may be fresh again at any moment.
  absl::Duration pause = std::min(kLongestPause, by_max_age_.begin()->first);
  if (const auto next = by_max_age_.lower_bound(age); next != by_max_age_.end()) {
    pause = std::min(pause, next->first - age);
  }
  age_timer_ = Runtime::System().RunAt(Deadline::After(std::max(pause, kShortestPause)),
                                       timer_guard_.Wrap([this] { CheckAges(); }));
}

void WatchRegistry::CheckAges() {
  MutexLock lock(mu_);
  if (closed_) return;
  if (ready_) {
    const auto fresh = by_max_age_.lower_bound(freshness_.age());
    for (auto it = by_max_age_.begin(); it != fresh; ++it) it->second->WakeLocked();
  }
  ScheduleAgeCheck();
}

}  // namespace qs::internal
