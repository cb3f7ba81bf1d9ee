// The names and meanings of the metrics.
#include "qs/metrics.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>
#include <ctime>
#include <limits>
#include <memory>

#include "lib/util/status.h"

namespace qs {
namespace {

// Adds samples that have the same labels.
class Group {
 public:
  explicit Group(Metrics& metrics, MetricLabels labels = {})
      : metrics_(metrics), labels_(std::move(labels)) {}

  Group With(std::string_view label, std::string_view value) const {
    Group group = *this;
    group.labels_.emplace_back(label, value);
    return group;
  }

  template <typename Number>
  void Gauge(std::string_view name, std::string_view help, Number value) const {
    metrics_.Add(fmt::format("qs_{}", name), help, MetricType::kGauge,
                 {labels_, static_cast<double>(value)});
  }

  void Counter(std::string_view name, std::string_view help, uint64_t value) const {
    metrics_.Add(fmt::format("qs_{}_total", name), help, MetricType::kCounter,
                 {labels_, static_cast<double>(value)});
  }

  void Histogram(std::string_view name, std::string_view help, double sum,
                 std::vector<HistogramBucket> buckets) const {
    metrics_.Add(fmt::format("qs_{}", name), help, MetricType::kHistogram,
                 {labels_, sum, std::move(buckets)});
  }

 private:
  Metrics& metrics_;
  MetricLabels labels_;
};

void AddMethod(const Group& method, const MethodStats& stats) {
  method.Counter("grpc_calls", "Calls that have ended, well or not.", stats.calls);
  method.Gauge("grpc_calls_in_progress", "Calls that have yet to end.", stats.in_progress);
  method.Counter("grpc_over_limit", "Calls refused at one of the server's limits.",
                 stats.over_limit);
  for (const auto& [code, count] : stats.errors) {
    method.With("code", absl::StatusCodeToString(code))
        .Counter("grpc_errors", "Calls that failed.", count);
  }
  // A histogram is many samples, and most servers never see most methods.
  if (stats.calls == 0) return;
  std::vector<HistogramBucket> buckets;
  for (size_t i = 0; i < stats.latency.size(); ++i) {
    const double bound = i < MethodStats::kLatencyMicros.size()
                             ? static_cast<double>(MethodStats::kLatencyMicros[i]) / 1e6
                             : std::numeric_limits<double>::infinity();
    buckets.push_back({bound, stats.latency[i]});
  }
  method.Histogram("grpc_call_duration_seconds", "From a call's arrival to its end.",
                   absl::ToDoubleSeconds(stats.total_latency), std::move(buckets));
}

}  // namespace

void Metrics::Add(std::string_view name, std::string_view help, MetricType type,
                  MetricSample sample) {
  auto family = std::ranges::find(families_, name, &MetricFamily::name);
  if (family == families_.end()) {
    family = families_.insert(family, {std::string(name), std::string(help), type, {}});
  }
  family->samples.push_back(std::move(sample));
}

void Metrics::AddNode(std::string_view database, const NodeStats& stats) {
  const Position& position = stats.position;
  const Group db = Group(*this).With("db", database);
  db.With("role", RoleName(position.role))
      .With("version", QS_VERSION)
      .Gauge("info", "Always 1; the labels describe the node.", 1);
  db.Gauge("ready", "1 if the database can serve reads.", position.ready);
  db.Gauge("index", "The newest write that is readable.", position.index);
  db.Gauge("generation", "Rises with each promote or restore.", position.generation);
  db.Gauge("age_seconds", "How old the view of the root may be; +Inf if unknown.",
           absl::ToDoubleSeconds(position.age));
  db.Gauge("upstream_failing", "1 while following the upstream fails.",
           !stats.upstream_error.empty());
  db.Gauge("storage_failing", "1 while the node cannot write to its disk.",
           !stats.storage_error.empty());
  db.Gauge("damaged", "1 while the database's data is damaged.", position.damaged);
  for (const StatField& field : StatFields()) {
    if (field.counter) {
      db.Counter(field.name, field.help, stats.*field.member);
    } else if (field.member == &NodeStats::lag_entries && stats.lag_unknown()) {
      db.Gauge(field.name, field.help, std::numeric_limits<double>::quiet_NaN());
    } else if (field.member == &NodeStats::filter_bits) {
      // Prometheus measures in bytes.
      db.Gauge("filter_bytes", "The size of the key filter.", stats.filter_bits / 8);
    } else {
      db.Gauge(field.name, field.help, stats.*field.member);
    }
  }
  for (const ReplicaHealth& health : stats.replicas) {
    const Group replica = db.With("replica", health.address);
    replica.Gauge("replica_healthy", "0 while the replica is set aside.", health.healthy);
    replica.Gauge("replica_latency_seconds", "A moving average of fetches from the replica.",
                  absl::ToDoubleSeconds(health.latency));
    replica.Counter("replica_calls", "Fetch calls to the replica.", health.calls);
    replica.Counter("replica_errors", "Fetch calls to the replica that failed.", health.errors);
  }
}

void Metrics::AddListener(std::string_view name, const ListenerStats& stats) {
  const Group listener = Group(*this).With("listener", name);
  listener.Gauge("connections", "Connections that are open.", stats.connections);
  listener.Counter("refused_connections", "Connections closed on arrival, at a limit.",
                   stats.refused_connections);
  listener.Counter("refused_credentials", "Tokens, certificates and plain text that were refused.",
                   stats.refused_credentials);
}

void Metrics::AddServer(std::string_view name, Server& server) {
  AddListener(name, server.Stats());
  for (const MethodStats& stats : server.CallStats()) {
    AddMethod(Group(*this).With("listener", name).With("method", stats.method), stats);
  }
}

void Metrics::AddArchiveCache(const ArchiveCacheStats& stats) {
  const Group cache(*this);
  cache.Counter("cache_hits", "Objects served from the disk alone.", stats.hits);
  cache.Counter("cache_misses", "Objects that waited for the bucket.", stats.misses);
  cache.Counter("cache_bucket_reads", "Ranges read from the bucket.", stats.bucket_reads);
  cache.Counter("cache_bucket_bytes", "The size of those ranges.", stats.bucket_bytes);
  cache.Counter("cache_bucket_failures", "Reads and polls of the bucket that failed.",
                stats.bucket_failures);
  cache.Gauge("cache_disk_bytes", "Disk that the chunks take.", stats.disk_bytes);
  cache.Gauge("cache_long_polls", "Long polls being held.", stats.long_polls);
}

void Metrics::AddServing(bool serving) {
  Group(*this).Gauge("serving", "1 while the process is ready for traffic.", serving);
}

void Metrics::AddCertificate(std::string_view setting, std::string_view file, absl::Time expiry) {
  Group(*this)
      .With("setting", setting)
      .With("file", file)
      .Gauge("certificate_expiry_timestamp_seconds", "When the certificate in force expires.",
             absl::ToDoubleSeconds(expiry - absl::UnixEpoch()));
}

absl::Status CheckReady(const std::map<std::string, Node*>& databases) {
  for (const auto& [name, node] : databases) {
    if (!node->position().ready) {
      return absl::UnavailableError(fmt::format("the database {} has not caught up yet", name));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Time> CertificateExpiry(const std::string& file, bool authorities) {
  std::vector<absl::Time> expiries;
  const std::unique_ptr<BIO, decltype(&BIO_free)> pem(BIO_new_file(file.c_str(), "re"), BIO_free);
  while (pem != nullptr) {
    const std::unique_ptr<X509, decltype(&X509_free)> certificate(
        PEM_read_bio_X509_AUX(pem.get(), nullptr, nullptr, nullptr), X509_free);
    tm time = {};
    if (!certificate || ASN1_TIME_to_tm(X509_get0_notAfter(certificate.get()), &time) != 1) break;
    expiries.push_back(absl::FromTM(time, absl::UTCTimeZone()));
  }
  ERR_clear_error();
  if (expiries.empty()) {
    return absl::InvalidArgumentError(fmt::format("cannot read a certificate from {}", file));
  }
  return authorities ? std::ranges::max(expiries) : std::ranges::min(expiries);
}

}  // namespace qs
