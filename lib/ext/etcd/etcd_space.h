// Measures etcd's room, and frees what the log's trims leave behind if that harms nobody.
#pragma once

#include <atomic>
#include <cstdint>

#include "lib/db/core.h"

namespace qs::internal {

class EtcdClient;

// A compaction drops the history of every key in etcd, so each follows a look for the keys of
// other programs. One thread may call NoteTrim and Tend, and any may call the rest.
class EtcdSpace {
 public:
  EtcdSpace(Core& core, EtcdClient& etcd, bool compact)
      : core_(core), etcd_(etcd), compact_(compact) {}

  void NoteTrim() { trimmed_ = true; }
  // Does what is due. No write depends on it, so what fails is only tried again later.
  void Tend();
  // 0 if unknown.
  uint64_t quota_bytes() const { return quota_bytes_; }
  void Report(NodeStats& stats) const;

 private:
  void Measure();
  // FailedPrecondition or PermissionDenied if qs must leave it to etcd's operator.
  absl::Status CompactIfAlone();

  Core& core_;
  EtcdClient& etcd_;
  const bool compact_;
  std::atomic<uint64_t> used_bytes_ = 0;
  std::atomic<uint64_t> quota_bytes_ = 0;

  bool trimmed_ = false;  // Since the last compaction.
  bool looked_ = false;
  bool warned_ = false;
  int failures_ = 0;
  // By uptime.
  absl::Duration measure_at_ = -absl::InfiniteDuration();
  absl::Duration look_at_ = -absl::InfiniteDuration();
};

}  // namespace qs::internal
