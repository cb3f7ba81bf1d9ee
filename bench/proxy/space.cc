// What a proxy holds, and the disk and network that this takes.
#include <algorithm>
#include <chrono>
#include <future>
#include <list>
#include <optional>
#include <thread>
#include <vector>

#include "bench/proxy/proxy.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "fmt/core.h"
#include "lib/util/compression.h"
#include "qs/working_set.h"

namespace qs::bench {
namespace {

void RequireValue(Reader& reader, const Record& record) {
  const std::optional<Entry> entry = Must(reader.Get(record.key));
  Require(entry.has_value() && entry->value == record.value, "wrong value for " + record.key);
}

// Leaves only the current values, in compacted files.
void ExpireAndCompact(Replica& replica) {
  std::this_thread::sleep_for(absl::ToChronoMilliseconds(2 * WithoutHistory().retention.log_age));
  Check(replica.Compact());
}

size_t DistinctKeys(const std::vector<uint64_t>& trace) {
  return *std::max_element(trace.begin(), trace.end()) + 1;
}

size_t Capacity(const std::vector<uint64_t>& trace, double share) {
  return static_cast<size_t>(share * static_cast<double>(DistinctKeys(trace)));
}

double LruHitRatio(const std::vector<uint64_t>& trace, size_t capacity) {
  std::list<uint64_t> newest_first;
  std::vector places(DistinctKeys(trace), newest_first.end());
  size_t hits = 0;
  for (const uint64_t key : trace) {
    if (places[key] != newest_first.end()) {
      ++hits;
      newest_first.erase(places[key]);
    }
    places[key] = newest_first.insert(newest_first.begin(), key);
    if (newest_first.size() > capacity) {
      places[newest_first.back()] = newest_first.end();
      newest_first.pop_back();
    }
  }
  return Ratio(hits, trace.size());
}

// Two proxies end with the same 1% of the values. One joins after the load. The other follows it,
// so every value passes through its log and its window.
template <typename Data, typename RecordAt>
void MeasureDisk(const Data& data, size_t count, const RecordAt& record_at) {
  uint64_t raw_bytes = 0;
  for (size_t i = 0; i < count; ++i) {
    const Record& record = record_at(i);
    raw_bytes += record.key.size() + record.value.size();
  }
  std::vector<std::string> cached;
  for (const uint32_t i : Shuffled(count, /*seed=*/0)) {
    if (cached.size() * 100 < count) cached.push_back(record_at(i).key);
  }

  const ScratchDir dir;
  Deployment nodes(dir.path());
  Replica& replica = nodes.StartReplica(WithoutHistory());
  ProxyOptions small = WithoutWindow();
  small.cache.soft_limit_bytes = raw_bytes / 100;
  const auto followed = nodes.OpenProxy("followed", small);
  Load(nodes.root(), data);
  nodes.CatchUp(*followed);
  const auto joined = nodes.OpenProxy("joined", WithoutWindow());
  ExpireAndCompact(replica);
  Fetch(*followed, cached);
  Fetch(*joined, cached);
  std::this_thread::sleep_for(std::chrono::seconds(15));

  const uint64_t replica_bytes = DirectoryBytes(dir.path() / "replica");
  fmt::print("{} keys, {} B raw; replica {} B\n", count, raw_bytes, replica_bytes);
  for (const auto& [name, proxy] : {std::pair("joined", &*joined), {"followed", &*followed}}) {
    const uint64_t bytes = DirectoryBytes(dir.path() / name);
    const uint64_t fetched = Must(proxy->Stats()).fetched_keys;
    Fetch(*proxy, cached);
    const double held = 1 - Ratio(Must(proxy->Stats()).fetched_keys - fetched, cached.size());
    fmt::print(
        "proxy that {}: {} B, {:.3f} of the replica, {:.3f} of raw; holds {:.1f}% of the "
        "{} values read\n",
        name, bytes, Ratio(bytes, replica_bytes), Ratio(bytes, raw_bytes), 100 * held,
        cached.size());
  }
}

}  // namespace

void ReadBack(const std::string& records_file) {
  const std::vector<Record> records = ReadRecords(records_file);
  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), records);
  nodes.StartReplica();
  const auto proxy = nodes.OpenProxy("proxy", WithoutWindow());
  size_t bytes = 0;
  for (const Record& record : records) {
    RequireValue(*proxy, record);
    bytes += record.value.size();
  }
  fmt::print("{} keys and {} B of values read back exactly; {} were fetched\n", records.size(),
             bytes, Must(proxy->Stats()).fetched_keys);
}

void HitRatios(const std::string& trace_file) {
  const std::vector<uint64_t> trace = ReadTrace(trace_file);
  for (const double share : {0.01, 0.05, 0.20}) {
    const size_t capacity = Capacity(trace, share);
    const double own = 100 * SimulateHitRatio(trace, capacity);
    const double lru = 100 * LruHitRatio(trace, capacity);
    fmt::print("{:2.0f}% cached ({} values): qs {:.2f}%, LRU {:.2f}%, {:+.2f} points\n",
               100 * share, capacity, own, lru, own - lru);
  }
}

void RealHitRatio(const std::string& trace_file, double cached_share) {
  const std::vector<uint64_t> trace = ReadTrace(trace_file);
  const size_t capacity = Capacity(trace, cached_share);
  const Synthetic data = {.keys = DistinctKeys(trace), .value_bytes = 1000, .compression = 1};
  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), data);
  nodes.StartReplica();
  ProxyOptions options = WithoutWindow();
  options.cache.soft_limit_bytes = capacity * (kKeyBytes + data.value_bytes);
  options.node.hot_table_bytes = 0;  // It would be a second cache.
  const auto proxy = nodes.OpenProxy("proxy", options);

  const auto within_limit = [&] {
    return Must(proxy->Stats()).value_bytes <= options.cache.soft_limit_bytes;
  };
  for (const uint64_t number : trace) {
    RequireValue(*proxy, data.At(number));
    // A replay that outran eviction would have a larger cache than the simulation.
    Require(Eventually(30, within_limit), "the proxy stays above its soft limit");
  }
  const NodeStats stats = Must(proxy->Stats());
  fmt::print("{} values cached: proxy {:.2f}% after {} eviction passes, simulated {:.2f}%\n",
             capacity, 100 - 100 * Ratio(stats.misses, trace.size()), stats.eviction_passes,
             100 * SimulateHitRatio(trace, capacity));
}

void DiskUse(const std::string& records_file) {
  const std::vector<Record> records = ReadRecords(records_file);
  MeasureDisk(records, records.size(), [&](size_t i) -> const Record& { return records[i]; });
}

void DiskUse(const Synthetic& data) {
  MeasureDisk(data, data.keys, [&](size_t i) { return data.At(i); });
}

void Limits() {
  constexpr uint64_t kSoftBytes = uint64_t{32} << 20;
  constexpr uint64_t kHardBytes = uint64_t{64} << 20;
  constexpr double kStreamSeconds = 10;
  const Synthetic data = {.keys = 100'000, .value_bytes = 4000, .compression = 1};
  const ScratchDir dir;
  Deployment nodes(dir.path());
  Load(nodes.root(), data);
  nodes.StartReplica();
  ProxyOptions options = WithoutWindow();
  options.cache.soft_limit_bytes = kSoftBytes;
  options.cache.hard_limit_bytes = kHardBytes;
  const auto proxy = nodes.OpenProxy("proxy", options);
  Check(proxy->Compact());

  // What the node says that its values take, and what its directory has really grown by.
  const uint64_t baseline = DirectoryBytes(dir.path() / "proxy");
  const auto reported = [&] { return Must(proxy->Stats()).value_bytes; };
  const auto grown = [&] {
    return std::max(DirectoryBytes(dir.path() / "proxy"), baseline) - baseline;
  };

  auto stream = std::async(std::launch::async, [&] {
    const std::vector<uint32_t> order = Shuffled(data.keys, /*seed=*/0);
    size_t next = 0;
    for (const Stopwatch watch; watch.seconds() < kStreamSeconds;) {
      std::vector<std::string> keys(4);
      for (std::string& key : keys) key = data.Key(order[next++ % order.size()]);
      Fetch(*proxy, keys);
    }
  });
  struct Gauge {
    const char* name;
    std::function<uint64_t()> read;
    uint64_t peak = 0;
    double last_above_soft_s = 0;
  } gauges[] = {{"value_bytes", reported}, {"directory growth", grown}};
  for (const Stopwatch watch; watch.seconds() < kStreamSeconds + 15;) {
    for (Gauge& gauge : gauges) {
      const uint64_t bytes = gauge.read();
      gauge.peak = std::max(gauge.peak, bytes);
      if (bytes > kSoftBytes) gauge.last_above_soft_s = watch.seconds();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  stream.get();

  const NodeStats stats = Must(proxy->Stats());
  Require(stats.fetched_bytes > kHardBytes, "the misses came too slowly to test the limits");
  fmt::print("{} misses of {} B in {} s; {} not stored; {} eviction passes\n", stats.misses,
             data.value_bytes, kStreamSeconds, stats.values_not_stored, stats.eviction_passes);
  for (const Gauge& gauge : gauges) {
    fmt::print(
        "{}: peak {:.2f} of the hard limit; above the soft limit for {:.1f} s of 15 s of "
        "quiet, and at {:.2f} of it in the end\n",
        gauge.name, Ratio(gauge.peak, kHardBytes),
        std::max(0.0, gauge.last_above_soft_s - kStreamSeconds), Ratio(gauge.read(), kSoftBytes));
  }
}

void Compression(const std::string& records_file) {
  std::vector<Record> records = ReadRecords(records_file);
  std::erase_if(records, [](const Record& record) {
    return record.binary || record.value.size() < CompressionOptions().min_bytes;
  });
  Require(!records.empty(), records_file + " has no text value large enough to be compressed");
  size_t raw_bytes = 0;
  for (const Record& record : records) raw_bytes += record.value.size();
  const auto report = [&](const char* where, uint64_t bytes) {
    fmt::print("{}: {} B, {:.2f}x smaller\n", where, bytes, Ratio(raw_bytes, bytes));
  };
  fmt::print("{} text values, {} B\n", records.size(), raw_bytes);

  const ScratchDir dir;
  Deployment nodes(dir.path());
  Replica& replica = nodes.StartReplica(WithoutHistory());
  Load(nodes.root(), records);
  nodes.CatchUp(replica);
  report("log, over TCP", BytesReceivedFrom(nodes.root_address()));
  ExpireAndCompact(replica);
  report("replica's directory", DirectoryBytes(dir.path() / "replica"));

  const auto proxy = nodes.OpenProxy("proxy", WithoutWindow());
  for (const Record& record : records) RequireValue(*proxy, record);
  report("proxy's keys and fetches, over TCP", BytesReceivedFrom(nodes.replica_address()));
  Check(proxy->Compact());
  report("proxy's directory", DirectoryBytes(dir.path() / "proxy"));
  for (Node* node : std::initializer_list<Node*>{&nodes.root(), &replica, proxy.get()}) {
    const NodeStats stats = Must(node->Stats());
    fmt::print("{}: {} encodes, {} decodes\n", RoleName(stats.position.role), stats.encodes,
               stats.decodes);
  }

  Samples encodes;
  Samples decodes;
  for (const Record& record : records) {
    StoredEntry stored = Must(replica.GetStored(record.key)).value();
    encodes.Time([&] { internal::Compress(record.value, CompressionOptions().level); });
    decodes.Time([&] { Must(Decode(std::move(stored))); });
  }
  const double mean_bytes = Ratio(raw_bytes, records.size());
  fmt::print("encode {:.2f} ns a byte, decode {:.2f}\n", encodes.Summarize().mean / mean_bytes,
             decodes.Summarize().mean / mean_bytes);
}

}  // namespace qs::bench
