#include "lib/ext/archive/aws_credentials.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "lib/ext/archive/thread.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kMaxRenewalMargin = absl::Minutes(10);
// For keys that do not say when they expire, such as those in a file that another program rewrites.
constexpr absl::Duration kRereadAfter = absl::Minutes(5);
constexpr absl::Duration kMinRenewalInterval = absl::Seconds(1);

}  // namespace

AwsCredentials::~AwsCredentials() {
  cancellation_.Cancel();
  if (thread_.joinable()) thread_.join();
}

absl::StatusOr<AwsKeys> AwsCredentials::Get(const RetryPolicy& retry) {
  MutexLock lock(mu_);
  if (source_ && !renewing_ && (refused_ || absl::Now() >= renew_at_) &&
      next_renewal_at_.passed()) {
    if (thread_.joinable()) thread_.join();  // It has nothing left to do.
    absl::StatusOr<std::thread> thread = StartArchiveThread("qs-aws-keys", [this] { Renew(); });
    failure_ = thread.status();
    renewing_ = thread.ok();
    if (renewing_) thread_ = *std::move(thread);
  }
  while (renewing_ && (!keys_ || refused_ || absl::Now() >= keys_->expires)) {
    if (retry.cancellation.reached()) return absl::CancelledError("the request was given up");
    if (retry.deadline.passed()) return absl::UnavailableError("no AWS credentials in time");
    renewed_.Wait(mu_, Deadline::After(absl::Milliseconds(25)));
  }
  // If the source has just given keys that look expired, it may be this clock that is wrong.
  if (keys_ && (failure_.ok() || absl::Now() < keys_->expires)) return *keys_;
  return failure_;
}

bool AwsCredentials::NoteRefused() {
  MutexLock lock(mu_);
  refused_ = true;
  return source_ != nullptr;
}

void AwsCredentials::Renew() {
  absl::StatusOr<AwsKeys> keys = source_(cancellation_);
  const absl::Time now = absl::Now();
  MutexLock lock(mu_);
  failure_ = keys.status();
  if (keys.ok()) keys_ = *std::move(keys);
  if (keys_ && keys_->expires == absl::InfiniteFuture()) {
    renew_at_ = now + kRereadAfter;
  } else if (keys_) {
    // Renews when half of the time is left. After a failure it tries again once a tenth has passed,
    // so attempts come more often as expiry nears.
    const absl::Duration left = keys_->expires - now;
    renew_at_ = keys_->expires - std::min(kMaxRenewalMargin, left * (failure_.ok() ? 0.5 : 0.9));
  }
  refused_ = renewing_ = false;
  next_renewal_at_ = Deadline::After(kMinRenewalInterval);
  renewed_.NotifyAll();
}

}  // namespace qs::internal
