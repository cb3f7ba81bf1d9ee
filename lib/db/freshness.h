// How old a node's view of the root may be.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/time/time.h"
#include "lib/db/node_context.h"

namespace qs::internal {

// Times are the runtime's Uptime. Thread-safe.
class Freshness {
 public:
  explicit Freshness(const NodeContext& node) : node_(node) {}

  // When the node last had every acknowledged write; minus infinity if that is unknown.
  absl::Duration fresh_at() const {
    if (node_.deposed_by() != 0) return -absl::InfiniteDuration();
    if (node_.sole_root()) return node_.runtime().Uptime();
    const int64_t micros = fresh_at_micros_;
    return micros == kUnknown ? -absl::InfiniteDuration() : absl::Microseconds(micros);
  }
  absl::Duration age() const {
    return node_.sole_root() && node_.deposed_by() == 0 ? absl::ZeroDuration()
                                                        : AgeSince(fresh_at());
  }
  absl::Duration AgeSince(absl::Duration fresh_at) const {
    return std::max(node_.runtime().Uptime() - fresh_at, absl::ZeroDuration());
  }

  // Ignores a time before the one that it has.
  void Advance(absl::Duration fresh_at) {
    const int64_t micros = absl::ToInt64Microseconds(fresh_at);  // Saturates.
    if (micros > fresh_at_micros_) fresh_at_micros_ = micros;
  }
  // What was known of one generation says nothing of the next.
  void Reset() { fresh_at_micros_ = kUnknown; }

 private:
  static constexpr int64_t kUnknown = INT64_MIN;

  const NodeContext& node_;
  std::atomic<int64_t> fresh_at_micros_ = kUnknown;
};

}  // namespace qs::internal
