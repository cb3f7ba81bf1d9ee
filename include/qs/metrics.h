// The metrics of `qs serve`, for a host to export as its own.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/archive_cache.h"
#include "qs/listener.h"
#include "qs/node.h"
#include "qs/server.h"
#include "qs/stats.h"

namespace qs {

enum class MetricType : uint8_t { kCounter, kGauge, kHistogram };

// Names and values.
using MetricLabels = std::vector<std::pair<std::string, std::string>>;

struct HistogramBucket {
  double upper_bound = 0;  // Inclusive. The last bucket's is infinite.
  uint64_t count = 0;      // Of this bucket alone, without those below it.
};

struct MetricSample {
  MetricLabels labels;
  double value = 0;  // For a histogram, the sum of all that it has observed.
  std::vector<HistogramBucket> buckets = {};
};

struct MetricFamily {
  std::string name;
  std::string help;
  MetricType type = MetricType::kGauge;
  std::vector<MetricSample> samples;
};

// The samples of one scrape, grouped by name. Make a new one for each scrape, and add each node or
// listener once. Not thread-safe.
class Metrics {
 public:
  // Its readiness, index, age and every other figure, with the label `db`. The statistics may as
  // well be those that a Client got.
  void AddNode(std::string_view database, const NodeStats& stats);
  // The connections of a Listener or AttachServer, with the label `listener`.
  void AddListener(std::string_view name, const ListenerStats& stats);
  // The same for a Server, and the calls, errors and latency of each of its methods.
  void AddServer(std::string_view name, Server& server);
  void AddArchiveCache(const ArchiveCacheStats& stats);
  // Whether the process should get traffic; see CheckReady.
  void AddServing(bool serving);
  // `setting` says what the file is for; see CertificateExpiry.
  void AddCertificate(std::string_view setting, std::string_view file, absl::Time expiry);

  // A sample of the host's own. Names must be valid in Prometheus, and the first sample of a name
  // decides its help and type.
  void Add(std::string_view name, std::string_view help, MetricType type, MetricSample sample);

  // In the order of their first samples.
  const std::vector<MetricFamily>& families() const { return families_; }

  static constexpr std::string_view kPrometheusContentType =
      "text/plain; version=0.0.4; charset=utf-8";
  std::string ToPrometheusText() const;

 private:
  std::vector<MetricFamily> families_;
};

// Unavailable, naming the database, until each node has caught up once. `qs serve` is ready when
// this and the Health of each of its listeners are OK.
absl::Status CheckReady(const std::map<std::string, Node*>& databases);

// When a PEM file stops being of use: a chain with its first certificate to expire, and a list of
// `authorities` with its last. InvalidArgument if no certificate can be read from it.
absl::StatusOr<absl::Time> CertificateExpiry(const std::string& file, bool authorities = false);

}  // namespace qs
