// Measures etcd's room, and frees what the log's trims leave behind if that harms nobody.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "lib/db/core.h"
#include "lib/ext/etcd/etcd_client.h"

namespace qs::internal {

// A compaction drops the history of every key in etcd up to a revision. Any key in that history
// either exists at that revision or was deleted before it, so this checks both for the keys of
// other programs. One thread may call NoteTrim and Maintain, and any may call the rest.
class EtcdSpace {
 public:
  EtcdSpace(Core& core, EtcdClient& etcd, bool compact)
      : core_(core), etcd_(etcd), compact_(compact) {}

  void NoteTrim(int64_t revision) { trimmed_ = revision; }
  // Does what is due. No write depends on it, so what fails is only tried again later.
  void Maintain();
  // 0 if unknown.
  uint64_t quota_bytes() const { return quota_bytes_; }
  void Report(NodeStats& stats) const;

 private:
  void Measure();
  // FailedPrecondition or PermissionDenied if qs must leave it to etcd's operator.
  absl::Status CompactIfAlone();
  // Advances `checked_` over the deletions that have arrived. Does not wait for more.
  absl::Status CheckDeletions();

  Core& core_;
  EtcdClient& etcd_;
  const bool compact_;
  std::atomic<uint64_t> used_bytes_ = 0;
  std::atomic<uint64_t> quota_bytes_ = 0;

  std::unique_ptr<EtcdClient::WatchStream> deletions_;  // Of every key, after `checked_`.
  std::string watched_;                                 // The address of that watch's member.
  // These three are revisions of etcd.
  int64_t trimmed_ = 0;  // This root's last trim.
  int64_t checked_ = 0;  // The last deletion that was checked.
  int64_t settled_ = 0;  // The last compaction that was made or ruled out.
  bool warned_ = false;
  int failures_ = 0;
  // By uptime.
  absl::Duration measure_at_ = -absl::InfiniteDuration();
  absl::Duration check_at_ = -absl::InfiniteDuration();
};

}  // namespace qs::internal
