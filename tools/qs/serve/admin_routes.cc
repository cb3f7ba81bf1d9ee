#include "serve/admin_routes.h"

#include <limits>
#include <vector>

#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"
#include "util/status.h"

namespace qs::program {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

// The samples of one scrape, grouped by name as the text format requires.
class Scrape {
 public:
  void Add(std::string_view name, std::string_view help, MetricType type, ClientMetric metric) {
    prometheus::MetricFamily& family = families_[std::string(name)];
    family.name = fmt::format("qs_{}{}", name, type == MetricType::Counter ? "_total" : "");
    family.help = help;
    family.type = type;
    family.metric.push_back(std::move(metric));
  }

  template <typename Number>
  void Gauge(std::string_view name, std::string_view help, const Labels& labels, Number value) {
    ClientMetric metric;
    metric.label = labels;
    metric.gauge.value = static_cast<double>(value);
    Add(name, help, MetricType::Gauge, std::move(metric));
  }

  void Counter(std::string_view name, std::string_view help, const Labels& labels, uint64_t value) {
    ClientMetric metric;
    metric.label = labels;
    metric.counter.value = static_cast<double>(value);
    Add(name, help, MetricType::Counter, std::move(metric));
  }

  std::string ToText() const {
    std::vector<prometheus::MetricFamily> families;
    families.reserve(families_.size());
    for (const auto& [name, family] : families_) families.push_back(family);
    return prometheus::TextSerializer().Serialize(families);
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

void AddNode(const std::string& database, const NodeStats& stats, Scrape& scrape) {
  const Position& position = stats.position;
  const Labels db = {{"db", database}};
  scrape.Gauge("info", "Always 1; the labels describe the node.",
               {db[0], {"role", std::string(RoleName(position.role))}, {"version", QS_VERSION}}, 1);
  scrape.Gauge("ready", "1 if the database can serve reads.", db, position.ready);
  scrape.Gauge("index", "The newest write that is readable.", db, position.index);
  scrape.Gauge("generation", "Rises with each promote or restore.", db, position.generation);
  scrape.Gauge("age_seconds", "How old the view of the root may be; +Inf if unknown.", db,
               absl::ToDoubleSeconds(position.age));
  scrape.Gauge("upstream_failing", "1 while following the upstream fails.", db,
               !stats.upstream_error.empty());
  scrape.Gauge("storage_failing", "1 while the node cannot write to its disk.", db,
               !stats.storage_error.empty());
  scrape.Gauge("damaged", "1 while the database's data is damaged.", db, position.damaged);
  for (const StatField& field : StatFields()) {
    if (field.counter) {
      scrape.Counter(field.name, field.help, db, stats.*field.member);
    } else if (field.member == &NodeStats::lag_entries && stats.lag_unknown()) {
      scrape.Gauge(field.name, field.help, db, std::numeric_limits<double>::quiet_NaN());
    } else if (field.member == &NodeStats::filter_bits) {
      // Prometheus measures in bytes.
      scrape.Gauge("filter_bytes", "The size of the key filter.", db, stats.filter_bits / 8);
    } else {
      scrape.Gauge(field.name, field.help, db, stats.*field.member);
    }
  }
  for (const ReplicaHealth& replica : stats.replicas) {
    const Labels labels = {db[0], {"replica", replica.address}};
    scrape.Gauge("replica_healthy", "0 while the replica is set aside.", labels, replica.healthy);
    scrape.Gauge("replica_latency_seconds", "A moving average of fetches from the replica.", labels,
                 absl::ToDoubleSeconds(replica.latency));
    scrape.Counter("replica_calls", "Fetch calls to the replica.", labels, replica.calls);
    scrape.Counter("replica_errors", "Fetch calls to the replica that failed.", labels,
                   replica.errors);
  }
}

void AddConnections(const std::string& listener, const ListenerStats& stats, Scrape& scrape) {
  const Labels labels = {{"listener", listener}};
  scrape.Gauge("connections", "Connections that are open.", labels, stats.connections);
  scrape.Counter("refused_connections", "Connections closed on arrival, at a limit.", labels,
                 stats.refused_connections);
  scrape.Counter("refused_credentials", "Tokens, certificates and plain text that were refused.",
                 labels, stats.refused_credentials);
}

void AddCache(const ArchiveCacheStats& stats, Scrape& scrape) {
  scrape.Counter("cache_hits", "Objects served from the disk alone.", {}, stats.hits);
  scrape.Counter("cache_misses", "Objects that waited for the bucket.", {}, stats.misses);
  scrape.Counter("cache_bucket_reads", "Ranges read from the bucket.", {}, stats.bucket_reads);
  scrape.Counter("cache_bucket_bytes", "The size of those ranges.", {}, stats.bucket_bytes);
  scrape.Counter("cache_bucket_failures", "Reads and polls of the bucket that failed.", {},
                 stats.bucket_failures);
  scrape.Gauge("cache_disk_bytes", "Disk that the chunks take.", {}, stats.disk_bytes);
  scrape.Gauge("cache_long_polls", "Long polls being held.", {}, stats.long_polls);
}

}  // namespace

void AdminRoutes::SetServing(const Nodes& nodes, DataRoutes* data) {
  const std::lock_guard lock(mu_);
  nodes_ = nodes;
  data_ = data;
}

void AdminRoutes::SetServing(ArchiveCache& cache) {
  const std::lock_guard lock(mu_);
  cache_ = &cache;
}

void AdminRoutes::SetDraining() {
  const std::lock_guard lock(mu_);
  draining_ = true;
}

absl::Status AdminRoutes::Readiness() {
  const std::lock_guard lock(mu_);
  if (draining_) return absl::UnavailableError("shutting down");
  if (nodes_.empty() && cache_ == nullptr) return absl::UnavailableError("starting");
  // First, since a damaged follower also has to catch up again.
  for (const WatchedListener& listener : listeners_) QS_RETURN_IF_ERROR(listener.health());
  for (const auto& [name, node] : nodes_) {
    if (!node->position().ready) {
      return absl::UnavailableError(fmt::format("the database {} has not caught up yet", name));
    }
  }
  return absl::OkStatus();
}

void AdminRoutes::Observe(std::string_view route, int status, absl::Duration took) {
  static const std::vector<double> kBucketSeconds = {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005,
                                                     0.01,   0.025,   0.1,    0.25,  1,      5};
  const std::lock_guard lock(mu_);
  latencies_.try_emplace({route, status}, kBucketSeconds)
      .first->second.Observe(absl::ToDoubleSeconds(took));
}

std::string AdminRoutes::Metrics() {
  Scrape scrape;
  scrape.Gauge("serving", "1 while /readyz succeeds.", {}, Readiness().ok());
  for (const auto& [path, file] : certificates_.Read()) {
    scrape.Gauge("certificate_expiry_timestamp_seconds", "When the certificate in force expires.",
                 {{"setting", file.setting}, {"file", path}},
                 absl::ToDoubleSeconds(file.expiry - absl::UnixEpoch()));
  }
  std::unique_lock lock(mu_);
  for (const auto& [kind, histogram] : latencies_) {
    ClientMetric metric = histogram.Collect();
    metric.label = {{"route", std::string(kind.first)}, {"code", std::to_string(kind.second)}};
    scrape.Add("http_request_duration_seconds", "From a request's arrival to its response.",
               MetricType::Histogram, std::move(metric));
  }
  const Nodes nodes = nodes_;
  DataRoutes* const data = data_;
  ArchiveCache* const cache = cache_;
  const std::vector<WatchedListener> listeners = listeners_;
  lock.unlock();
  for (const WatchedListener& listener : listeners)
    AddConnections(listener.name, listener.stats(), scrape);
  if (cache != nullptr) AddCache(cache->Stats(), scrape);
  for (const auto& [name, node] : nodes) {
    if (const absl::StatusOr<NodeStats> stats = node->Stats(); stats.ok()) {
      AddNode(name, *stats, scrape);
    }
    if (data != nullptr) {
      scrape.Gauge("http_long_polls", "Long polls being held.", {{"db", name}},
                   data->HeldLongPolls(name));
    }
  }
  return scrape.ToText();
}

void AdminRoutes::Handle(const HttpRequest& request, HttpResponder respond) {
  // Shortages and damage pass by themselves or need an operator, and a restart helps with neither.
  if (request.path == "/healthz") return respond(TextResponse(200, "ok"));
  if (request.path == "/readyz") {
    const absl::Status readiness = Readiness();
    return respond(readiness.ok() ? TextResponse(200, "ready") : ErrorResponse(readiness));
  }
  if (request.path != "/metrics") {
    return respond(TextResponse(404, "unknown path; use /healthz, /readyz or /metrics"));
  }
  scrapes_->Run([this, respond = std::move(respond)] {
    respond({.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = Metrics()});
  });
}

}  // namespace qs::program
