// Keeps AWS keys from expiring.
#pragma once

#include <optional>
#include <thread>
#include <utility>

#include "lib/ext/archive/aws_config.h"

namespace qs::internal {

// Thread-safe. It renews on a thread of its own, so a slow source holds up no request while the old
// keys last, and a request that gives up does not waste the renewal.
class AwsCredentials {
 public:
  explicit AwsCredentials(const AwsConfig& config)
      : source_(config.key_source), keys_(config.fixed_keys) {}
  ~AwsCredentials();

  absl::StatusOr<AwsKeys> Get(const RetryPolicy& retry);
  // Call it when a server has refused the keys. Returns whether a renewal may bring others.
  bool NoteRefused();

 private:
  void Renew();

  const AwsKeySource source_;
  CancellationToken cancellation_;
  Mutex mu_;
  CondVar renewed_;
  std::optional<AwsKeys> keys_ ABSL_GUARDED_BY(mu_);
  absl::Status failure_ ABSL_GUARDED_BY(mu_);  // Of the last renewal.
  bool refused_ ABSL_GUARDED_BY(mu_) = false;
  bool renewing_ ABSL_GUARDED_BY(mu_) = false;
  absl::Time renew_at_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  // Keeps refused keys from flooding the source with requests.
  Deadline next_renewal_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  std::thread thread_;  // Replaced only under mu_.
};

}  // namespace qs::internal
