#include "qs/stats.h"

#include <array>

namespace qs {
namespace {

constexpr bool kCounter = true;
constexpr bool kGauge = false;

constexpr auto kFields = std::to_array<StatField>({
    {"absent_by_filter", &NodeStats::absent_by_filter, kCounter,
     "Lookups of absent keys that the key filter answered."},
    {"absent_by_disk", &NodeStats::absent_by_disk, kCounter,
     "Lookups of absent keys that went to disk."},
    {"hot_hits", &NodeStats::hot_hits, kCounter, "Lookups answered from the hot table."},
    {"disk_hits", &NodeStats::disk_hits, kCounter,
     "Lookups answered with a value on this node's disk."},
    {"misses", &NodeStats::misses, kCounter, "Lookups that waited for a replica."},
    {"keys", &NodeStats::keys, kGauge, "Keys in the database."},
    {"disk_bytes", &NodeStats::disk_bytes, kGauge, "Size of every file in the node's directory."},
    {"log_bytes", &NodeStats::log_bytes, kGauge, "Size of the log's tables."},
    {"history_bytes", &NodeStats::history_bytes, kGauge, "Size of the history's tables."},
    {"log_first_index", &NodeStats::log_first_index, kGauge, "The oldest entry in the log."},
    {"history_horizon", &NodeStats::history_horizon, kGauge,
     "The oldest index that history can answer for in full."},
    {"filter_bits", &NodeStats::filter_bits, kGauge,
     "Size of the key filter; 0 while there is none."},
    {"filter_rebuilds", &NodeStats::filter_rebuilds, kCounter, "Times the key filter was built."},
    {"commits", &NodeStats::commits, kCounter, "Synced commits, each of one or more entries."},
    {"lag_entries", &NodeStats::lag_entries, kGauge,
     "Entries that the parent last reported and this node lacks."},
    {"snapshots_loaded", &NodeStats::snapshots_loaded, kCounter,
     "Snapshots copied from a parent, the first included."},
    {"replicated_bytes", &NodeStats::replicated_bytes, kCounter,
     "Bytes of log and snapshots received from parents."},
    {"children", &NodeStats::children, kGauge, "Followers being fed."},
    {"entries_encoded", &NodeStats::entries_encoded, kCounter,
     "Log entries encoded for followers. Those in step share one encoding."},
    {"fetched_keys", &NodeStats::fetched_keys, kCounter,
     "Values fetched from replicas and relays."},
    {"fetched_bytes", &NodeStats::fetched_bytes, kCounter, "Stored bytes of the values fetched."},
    {"fetch_failures", &NodeStats::fetch_failures, kCounter, "Values that could not be fetched."},
    {"fetch_retries", &NodeStats::fetch_retries, kCounter,
     "Fetch calls made again after a failure."},
    {"fetch_hedges", &NodeStats::fetch_hedges, kCounter,
     "Fetch calls made to a second replica because the first was slow."},
    {"fetches_waiting", &NodeStats::fetches_waiting, kGauge,
     "Values waiting for room among the bytes in flight."},
    {"fetch_bytes_in_flight", &NodeStats::fetch_bytes_in_flight, kGauge,
     "Bytes being fetched or waiting to be stored."},
    {"fetched_from_relays", &NodeStats::fetched_from_relays, kCounter,
     "Fetched values that came from a relay."},
    {"prefetched_keys", &NodeStats::prefetched_keys, kCounter,
     "Values fetched because a neighbour missed them."},
    {"relay_hits", &NodeStats::relay_hits, kCounter,
     "Other proxies' fetches answered from this one's disk."},
    {"relay_misses", &NodeStats::relay_misses, kCounter,
     "Other proxies' fetches passed on to a replica."},
    {"value_bytes", &NodeStats::value_bytes, kGauge, "Disk that a proxy's values take."},
    {"values_not_stored", &NodeStats::values_not_stored, kCounter,
     "Values not stored because the cache was at its hard limit."},
    {"evictions", &NodeStats::evictions, kCounter, "Values evicted."},
    {"eviction_passes", &NodeStats::eviction_passes, kCounter, "Compactions run to evict values."},
    {"window_first_index", &NodeStats::window_first_index, kGauge,
     "The oldest index in a proxy's window, which ends at its index."},
    {"pinned_incomplete", &NodeStats::pinned_incomplete, kGauge,
     "1 while some pinned value may not be held."},
    {"encodes", &NodeStats::encodes, kCounter, "Values that the root compressed."},
    {"encode_input_bytes", &NodeStats::encode_input_bytes, kCounter,
     "Size of those values before compression."},
    {"encode_output_bytes", &NodeStats::encode_output_bytes, kCounter,
     "Size of those values after compression."},
    {"decodes", &NodeStats::decodes, kCounter, "Values decompressed for callers in this process."},
    {"archive_index", &NodeStats::archive_index, kGauge,
     "The newest index that this publisher has seen in its archive."},
    {"archive_lag_entries", &NodeStats::archive_lag_entries, kGauge,
     "Entries that this publisher has and its archive lacks."},
    {"archive_failing", &NodeStats::archive_failing, kGauge,
     "1 while publishing to the archive fails."},
    {"archive_failures", &NodeStats::archive_failures, kCounter,
     "Attempts to publish or expire that failed."},
    {"archive_bytes", &NodeStats::archive_bytes, kCounter,
     "Bytes of snapshots and log uploaded to the archive."},
    {"archive_snapshots", &NodeStats::archive_snapshots, kCounter,
     "Snapshots uploaded to the archive."},
    {"archive_expired_objects", &NodeStats::archive_expired_objects, kCounter,
     "Objects deleted from the archive."},
});

}  // namespace

std::span<const StatField> StatFields() { return kFields; }

std::string_view RoleName(Role role) {
  switch (role) {
    case Role::kRoot:
      return "root";
    case Role::kReplica:
      return "replica";
    case Role::kProxy:
      return "proxy";
  }
  return "unknown";
}

}  // namespace qs
