#include "serve/long_polls.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace qs::program {
namespace {

// A write ends the wait at once; this only bounds how late a timeout or a release is noticed.
constexpr absl::Duration kTick = absl::Milliseconds(100);

}  // namespace

bool LongPolls::Poll::IsOver(const Position& position, Clock::time_point now) const {
  return now >= deadline ||
         (position.ready && (position.index > after || !generation.Matches(position)));
}

LongPolls::~LongPolls() {
  Release();
  thread_.join();
}

void LongPolls::Add(Index after, Generation generation, absl::Duration timeout, Done done) {
  const Clock::time_point now = Clock::now();
  Poll poll = {after, generation, now + absl::ToChronoMilliseconds(timeout), std::move(done)};
  std::unique_lock lock(mu_);
  // Read under the lock, so that a write is seen either here or by the next sweep.
  const Position position = node_.position();
  if (released_ || poll.IsOver(position, now)) {
    lock.unlock();
    return poll.done(position);
  }
  polls_.push_back(std::move(poll));
  changed_.notify_one();
}

void LongPolls::Release() {
  const std::lock_guard lock(mu_);
  released_ = true;
  changed_.notify_one();
}

size_t LongPolls::held() {
  const std::lock_guard lock(mu_);
  return polls_.size();
}

void LongPolls::Run() {
  std::unique_lock lock(mu_);
  while (true) {
    changed_.wait(lock, [this] { return released_ || !polls_.empty(); });
    const bool last = released_;
    const Position position = node_.position();
    const Clock::time_point now = Clock::now();
    const auto first_over = std::partition(polls_.begin(), polls_.end(), [&](const Poll& poll) {
      return !last && !poll.IsOver(position, now);
    });
    const std::vector<Poll> over(std::make_move_iterator(first_over),
                                 std::make_move_iterator(polls_.end()));
    polls_.erase(first_over, polls_.end());
    lock.unlock();
    for (const Poll& poll : over) poll.done(position);
    if (last) return;

    const absl::Status waited = node_.WaitFor(position.ready ? position.index + 1 : 0, kTick);
    lock.lock();
    // A node that fails at once must not make this spin.
    if (!waited.ok() && !absl::IsDeadlineExceeded(waited)) {
      changed_.wait_for(lock, absl::ToChronoMilliseconds(kTick), [this] { return released_; });
    }
  }
}

}  // namespace qs::program
