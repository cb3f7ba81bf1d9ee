// What a node reports about itself.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "qs/types.h"

namespace qs {

// One of the replicas or relays that a proxy fetches from.
struct ReplicaHealth {
  std::string address;
  bool healthy = false;    // False while it is set aside.
  Index index = 0;         // The newest that it has reported.
  absl::Duration latency;  // A moving average of its fetches.
  uint64_t calls = 0;
  uint64_t errors = 0;
  std::string last_error;
  bool relay = false;
  bool remote = false;        // In another site.
  absl::Duration round_trip;  // Of its quickest recent probe.
};

// One node of the replication tree, as it last reported itself; about a second ago for each hop.
struct TreeNode {
  uint64_t id = 0;      // Random for each opening.
  uint64_t parent = 0;  // 0 for the node that was asked.
  std::string name;
  Role role = Role::kRoot;
  Index index = 0;
  // Behind the root, as far as the node that was asked knows the root's index.
  uint64_t lag_entries = 0;
  absl::Duration age;         // It includes the time since the report.
  absl::Duration round_trip;  // To its parent.
  // Nothing has been heard of it for five seconds. It stays listed for ten minutes.
  bool lost = false;
};

// Where a node stands. Cheap enough to ask for with every request.
struct Position {
  Role role = Role::kRoot;
  bool ready = false;  // It has caught up once, so it serves reads.
  uint64_t generation = 0;
  Index index = 0;
  // The node holds every write that the root had acknowledged this long ago. Zero on a root,
  // infinite if unknown.
  absl::Duration age = absl::InfiniteDuration();
  // Its data is damaged, so some or all reads fail with DataLoss. A follower mends itself.
  bool damaged = false;
  // Differs between two restores or promotes that got the same generation. 0 if unknown.
  uint64_t generation_id = 0;
};

// Counters start at zero when the node opens. StatFields() describes each number.
struct NodeStats {
  Position position;
  std::string database_id;
  std::string upstream;        // The parent being followed; empty if there is none.
  std::string upstream_error;  // Why following last failed; empty while it works.
  std::string storage_error;   // Why the last write to disk failed; empty if it succeeded.
  std::string damage;          // What is damaged, and the way out; empty if nothing is.
  std::vector<ReplicaHealth> replicas;
  std::vector<TreeNode> tree;  // This node and all that follow it, each after its parent.

  uint64_t absent_by_filter = 0;
  uint64_t absent_by_disk = 0;
  uint64_t hot_hits = 0;
  uint64_t disk_hits = 0;
  uint64_t misses = 0;
  uint64_t reads_refused = 0;
  uint64_t reads_failed = 0;

  uint64_t keys = 0;
  uint64_t memory_keys = 0;
  uint64_t memory_bytes = 0;
  uint64_t memory_loading = 0;
  uint64_t disk_bytes = 0;
  uint64_t log_bytes = 0;
  uint64_t history_bytes = 0;
  uint64_t log_first_index = 0;
  uint64_t history_horizon = 0;
  uint64_t filter_bits = 0;
  uint64_t filter_rebuilds = 0;
  uint64_t commits = 0;
  uint64_t repairs = 0;
  uint64_t deposed_by = 0;
  uint64_t keys_expired = 0;

  uint64_t lag_entries = 0;
  uint64_t snapshots_loaded = 0;
  uint64_t replicated_bytes = 0;
  uint64_t children = 0;
  uint64_t entries_encoded = 0;

  uint64_t fetched_keys = 0;
  uint64_t fetched_bytes = 0;
  uint64_t fetch_failures = 0;
  uint64_t fetch_retries = 0;
  uint64_t fetch_hedges = 0;
  uint64_t fetches_waiting = 0;
  uint64_t fetch_bytes_in_flight = 0;
  uint64_t fetched_from_relays = 0;
  uint64_t prefetched_keys = 0;
  uint64_t relay_hits = 0;
  uint64_t relay_misses = 0;

  uint64_t value_bytes = 0;
  uint64_t values_not_stored = 0;
  uint64_t evictions = 0;
  uint64_t eviction_passes = 0;
  uint64_t window_first_index = 0;
  uint64_t pinned_incomplete = 0;

  uint64_t encodes = 0;
  uint64_t encode_input_bytes = 0;
  uint64_t encode_output_bytes = 0;
  uint64_t decodes = 0;

  uint64_t archive_index = 0;
  uint64_t archive_lag_entries = 0;
  uint64_t archive_failing = 0;
  uint64_t archive_failures = 0;
  uint64_t archive_bytes = 0;
  uint64_t archive_snapshots = 0;
  uint64_t archive_expired_objects = 0;

  uint64_t etcd_used_bytes = 0;
  uint64_t etcd_quota_bytes = 0;

  // The share of the keys, from 0 to 1, whose values are in memory.
  double memory_share() const {
    return memory_keys >= keys ? 1 : static_cast<double>(memory_keys) / static_cast<double>(keys);
  }
  // A node that has no fresh word from the root cannot tell whether `lag_entries` of 0 is true.
  bool lag_unknown() const {
    return lag_entries == 0 && (!upstream_error.empty() || position.age > absl::Seconds(3));
  }
};

struct StatField {
  std::string_view name;  // As the member is spelled.
  uint64_t NodeStats::*member;
  bool counter;  // It only rises; otherwise it is a gauge.
  std::string_view help;
};

// Every uint64_t member of NodeStats, for hosts that export them as metrics.
std::span<const StatField> StatFields();

}  // namespace qs
