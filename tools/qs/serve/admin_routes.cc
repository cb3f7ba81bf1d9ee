#include "serve/admin_routes.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "util/status.h"

namespace qs::program {
namespace {

std::vector<HistogramBucket> LatencyBuckets() {
  std::vector<HistogramBucket> buckets;
  for (const double seconds : {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1,
                               0.25, 1.0, 5.0, std::numeric_limits<double>::infinity()}) {
    buckets.push_back({.upper_bound = seconds});
  }
  return buckets;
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
  return CheckReady(nodes_);
}

void AdminRoutes::Observe(std::string_view route, int status, absl::Duration took) {
  const double seconds = absl::ToDoubleSeconds(took);
  const std::lock_guard lock(mu_);
  MetricSample& histogram = latencies_[{route, status}];
  if (histogram.buckets.empty()) {
    histogram.labels = {{"route", std::string(route)}, {"code", std::to_string(status)}};
    histogram.buckets = LatencyBuckets();
  }
  histogram.value += seconds;
  ++std::ranges::lower_bound(histogram.buckets, seconds, {}, &HistogramBucket::upper_bound)->count;
}

std::string AdminRoutes::Scrape() {
  Metrics metrics;
  metrics.AddServing(Readiness().ok());
  for (const auto& [path, file] : certificates_.Read()) {
    metrics.AddCertificate(file.setting, path, file.expiry);
  }
  std::unique_lock lock(mu_);
  for (const auto& [kind, histogram] : latencies_) {
    metrics.Add("qs_http_request_duration_seconds", "From a request's arrival to its response.",
                MetricType::kHistogram, histogram);
  }
  const Nodes nodes = nodes_;
  DataRoutes* const data = data_;
  ArchiveCache* const cache = cache_;
  const std::vector<WatchedListener> listeners = listeners_;
  lock.unlock();
  for (const WatchedListener& listener : listeners) listener.report(metrics);
  if (cache != nullptr) metrics.AddArchiveCache(cache->Stats());
  for (const auto& [name, node] : nodes) {
    if (const absl::StatusOr<NodeStats> stats = node->Stats(); stats.ok()) {
      metrics.AddNode(name, *stats);
    }
    if (data != nullptr) {
      metrics.Add("qs_http_long_polls", "Long polls being held.", MetricType::kGauge,
                  {{{"db", name}}, static_cast<double>(data->HeldLongPolls(name))});
    }
  }
  return metrics.ToPrometheusText();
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
    respond({.content_type = std::string(Metrics::kPrometheusContentType), .body = Scrape()});
  });
}

}  // namespace qs::program
